"""An architecture takes one class and one row. This one shares as little as it can with BERT."""

import dataclasses
import functools
import json
import shutil

import keras
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch.nn import functional

import bertpre as api
from bertpre.models import ARCHITECTURES
from bertpre.models.architecture import Architecture, Weight, dense_shapes, norm_shapes
from bertpre.run import Run
from tests.helpers import ROOT, SAMPLE, records, succeeds

TEXTS = ["The ferry leaves at seven.", "서울은 수도"]
LOOP = {"input_file": SAMPLE, "train_batch_size": 4, "max_eval_sequences": 8, "num_train_steps": 3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreNorm(Architecture):
    """It has no positions, no segments and no NSP, and a setting that no flag stands for."""

    type_vocab_size: int = 0
    residual_scale: float = 1.0

    model_type, title, class_prefix = "prenorm", "PreNorm", "PreNorm"
    token_table, output_bias, layer_prefix = "net.words.weight", "lm.offset", "net.blocks."

    def encoder_shapes(self):
        hidden, inner = self.hidden_size, self.intermediate_size
        shapes = {self.token_table: Weight((self.vocab_size, hidden), "embeddings")}
        for block in (f"net.blocks.{number}" for number in range(self.num_hidden_layers)):
            for part in "qkvo":
                shapes |= dense_shapes(f"{block}.{part}", hidden, hidden)
            shapes |= norm_shapes(f"{block}.ln1", hidden) | norm_shapes(f"{block}.ln2", hidden)
            shapes |= dense_shapes(f"{block}.up", hidden, inner)
            shapes |= dense_shapes(f"{block}.down", inner, hidden)
        return shapes | norm_shapes("net.ln", hidden)

    def pooler_shapes(self):
        size = self.hidden_size
        return norm_shapes("pre_classifier.ln", size) | dense_shapes(
            "pre_classifier.mix", size, size, "heads"
        )

    def mlm_shapes(self):
        bias = {self.output_bias: Weight((self.vocab_size,), "vectors")}
        return norm_shapes("lm.ln", self.hidden_size) | bias

    def encode(self, ops, tokens, positions=None, depth=None):
        x = ops.embed(self.token_table, tokens.token_ids)
        for number in range(self.num_hidden_layers if depth is None else depth):
            block = functools.partial(self._block, ops.fold(number), f"net.blocks.{number}", tokens)
            x = ops.layer(block, x)
        x = x if positions is None else ops.gather(x, positions)
        return ops.by_sequence(ops.norm("net.ln", x, self.layer_norm_eps), tokens)

    def _block(self, ops, name, tokens, x):
        normed = ops.norm(f"{name}.ln1", x, self.layer_norm_eps)
        projections = ops.denses([f"{name}.{part}" for part in "qkv"], normed)
        context = ops.attention(projections, tokens, None, self.num_attention_heads, 0.0)
        x = x + self.residual_scale * ops.cast(ops.dense(f"{name}.o", context), x.dtype)
        inner = ops.dense(f"{name}.up", ops.norm(f"{name}.ln2", x, self.layer_norm_eps))
        output = ops.dense(f"{name}.down", ops.activation("relu", inner))
        return x + ops.cast(ops.dropout(output, self.hidden_dropout_prob), x.dtype)

    def pool(self, ops, first_states):
        mixed = ops.dense("pre_classifier.mix", first_states)
        return ops.norm("pre_classifier.ln", mixed, self.layer_norm_eps)

    def transform(self, ops, states):
        return ops.norm("lm.ln", states, self.layer_norm_eps)


class InTorch:
    """The same model, from a folder's files alone."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text("utf-8"))
        self.weights = safetensors.torch.load_file(folder / "model.safetensors")
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def dense(self, name, x):
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name, x):
        gain, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, [16], gain, bias, 1e-12)

    def states(self, text):
        x = self.weights["net.words.weight"][self.tokenizer(text).input_ids]
        for block in (f"net.blocks.{n}" for n in range(self.config["num_hidden_layers"])):
            projections = (self.dense(f"{block}.{y}", self.norm(f"{block}.ln1", x)) for y in "qkv")
            by_head = (y.view(-1, 2, 8).transpose(0, 1) for y in projections)
            context = functional.scaled_dot_product_attention(*by_head).transpose(0, 1).flatten(1)
            x = x + self.config["residual_scale"] * self.dense(f"{block}.o", context)
            inner = self.dense(f"{block}.up", self.norm(f"{block}.ln2", x)).relu()
            x = x + self.dense(f"{block}.down", inner)
        return self.norm("net.ln", x)

    def logits(self, text):
        mixed = self.dense("pre_classifier.mix", self.states(text)[0])
        return self.dense("classifier", self.norm("pre_classifier.ln", mixed))


@pytest.fixture(scope="module")
def published(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prenorm")
    sizes = {"vocab_size": 900, "hidden_size": 16, "num_hidden_layers": 3, "intermediate_size": 24}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 48, "residual_scale": 0.5}
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "prenorm"}))
    model, _ = PreNorm(**sizes), torch.manual_seed(0)
    shapes = model.encoder_shapes() | model.mlm_shapes()
    weights = {name: 0.5 * torch.randn(weight.shape) for name, weight in shapes.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(trained / "export" / name, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "prenorm", PreNorm)
        yield folder


def assert_fills_and_embeds_as_in_torch(name, folder):
    ours, theirs = api.load(name), InTorch(folder)
    expected = torch.stack([theirs.states(text).mean(0) for text in TEXTS])
    np.testing.assert_allclose(ours.embed(TEXTS), expected, atol=1e-4)

    state = theirs.norm("lm.ln", theirs.states("[MASK] ferry")[1])
    logits = theirs.weights["net.words.weight"] @ state + theirs.weights["lm.offset"]
    best, (guesses,) = logits.softmax(0).topk(5), ours.fill_mask("[MASK] ferry")
    assert [x.id for x in guesses] == best.indices.tolist()
    assert [x.probability for x in guesses] == pytest.approx(best.values.tolist(), abs=1e-5)


def test_it_fills_masks_and_embeds(published):
    assert_fills_and_embeds_as_in_torch(published, published)


@pytest.mark.parametrize(
    ("flags", "loss"),
    [({}, "distillation_loss"), ({"objective": "mlm", "max_seq_length": 40}, "mlm_loss")],
)
def test_it_is_pretrained_further_with_fewer_layers(published, tmp_path, flags, loss):
    flags = flags | LOOP | {"num_hidden_layers": 2, "learning_rate": 1e-3}
    done = succeeds("pretrain", init_checkpoint=published, output_dir=tmp_path, **flags)
    assert "freshly" not in done.err and "warning" not in done.err
    first, *_, last = records(tmp_path, "eval")
    assert last[loss] < first[loss]

    before, after = InTorch(published), InTorch(tmp_path / "export")
    assert after.config["architectures"] == ["PreNormForMaskedLM"]
    assert (after.config["num_hidden_layers"], after.config["residual_scale"]) == (2, 0.5)
    moved = after.weights["net.blocks.1.up.weight"] - before.weights["net.blocks.2.up.weight"]
    assert 0 < moved.abs().max() < 0.01
    assert_fills_and_embeds_as_in_torch(tmp_path, tmp_path / "export")


def test_it_is_fine_tuned_and_exported_for_transformers_and_for_keras(published, tmp_path):
    flags = {"train_file": ROOT / "examples" / "topics.csv", "num_train_steps": 3}
    flags |= {"num_hidden_layers": 1}
    succeeds("finetune", "--nobaseline", model=published, output_dir=tmp_path, **flags)
    run = Run(tmp_path)  # three steps leave nothing to calibrate, so it is given a temperature
    dataclasses.replace(run.outcome, temperature=2.0).write(run.outcome_file)
    succeeds("export", output_dir=tmp_path)
    ours, theirs = api.load(tmp_path), InTorch(tmp_path / "export")
    assert theirs.config["architectures"] == ["PreNormForSequenceClassification"]
    logits = torch.stack([theirs.logits(text) for text in TEXTS])
    found = [row[f"probability_{theirs.config['id2label']['0']}"] for row in ours.predict(TEXTS)]
    assert found == pytest.approx(logits.softmax(1)[:, 0].tolist(), abs=1e-4)

    # The new norm began with gains of one, and the temperature went into the last layer alone.
    assert json.loads((tmp_path / "export" / "bertpre.json").read_text())["temperature"] == 2
    np.testing.assert_allclose(theirs.weights["pre_classifier.ln.weight"], 1, atol=0.01)

    succeeds("export", output_dir=tmp_path, format="keras")
    model = keras.models.load_model(tmp_path / "export_keras" / "model.keras")
    np.testing.assert_allclose(model(ours.tokenize(TEXTS))["logits"], logits, atol=1e-4)
