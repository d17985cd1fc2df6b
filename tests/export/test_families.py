"""Tiny random models of each family, beside transformers."""

import functools
import json
import shutil

import keras
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tensorflow as tf
import tokenizers
import torch
import transformers

import bertpre as api
from bertpre.adapt import add_terms
from bertpre.errors import UserError
from bertpre.export import write_model
from bertpre.models.architecture import Tokens
from bertpre.models.heads import MaskedLmHead
from bertpre.models.numpy_ops import NumpyOps
from bertpre.predict import named_outputs
from bertpre.pretrained import open_model
from bertpre.run import ExportManifest
from bertpre.tasks import task_of
from tests.helpers import ENGLISH, KOREAN, ROOT, SAMPLE, records, refusal, succeeds

FIRSTS = ["The ferry leaves.", " 서울은 수도", "ฝนตก " + "harbour " * 60]
SECONDS = ["It is\n    dark.", "", "The boats are in the harbour."]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
AUTO = {
    "MaskedLM": transformers.AutoModelForMaskedLM,
    "PreTraining": transformers.AutoModelForPreTraining,
    "SequenceClassification": transformers.AutoModelForSequenceClassification,
    "TokenClassification": transformers.AutoModelForTokenClassification,
    "QuestionAnswering": transformers.AutoModelForQuestionAnswering,
    "Model": transformers.AutoModel,
}


@functools.cache
def their_tokenizer(family):
    words = sorted(set((ENGLISH + KOREAN).lower().split()))[::4] + sorted(set(ENGLISH + KOREAN))
    words = [word for word in dict.fromkeys(words) if word.strip()]
    if family == "roberta":
        engine = tokenizers.ByteLevelBPETokenizer()
        engine.train_from_iterator([ENGLISH, KOREAN], 600, 2, False, SPECIALS)
        model = json.loads(engine.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    if family == "modernbert":
        engine = tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc")
        engine.train_from_iterator([ENGLISH, KOREAN], 600, 2, False)
        engine.add_tokens(["    ", "   ", "  "])
        names = {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "cls", "sep", "pad", "mask")}
        engine.add_special_tokens([tokenizers.AddedToken(x, lstrip=True) for x in names.values()])
        engine.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [SEP]",
            "[CLS] $A [SEP] $B [SEP]",
            [(x, engine.token_to_id(x)) for x in ("[CLS]", "[SEP]")],
        )
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(engine.to_str()),
            model_input_names=["input_ids", "attention_mask"],
            **names,
        )
    if family in ("xlm-roberta", "camembert"):
        pieces = [*SPECIALS, "▁", *words, *(f"▁{word}" for word in words)]
        return transformers.XLMRobertaTokenizer(
            [(piece, -1 - i / 999) for i, piece in enumerate(pieces)]
        )
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *(f"##{x}" for x in words)]
    kind = (
        transformers.DistilBertTokenizer if family == "distilbert" else transformers.BertTokenizer
    )
    return kind({piece: index for index, piece in enumerate(pieces)})


def publish(folder, family, head, labels=2, settings=(), **saving):
    """Saves a model whose weights are large enough for every part to matter."""
    torch.manual_seed(0)
    tokenizer = their_tokenizer(family)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 40, "num_labels": labels}
    sizes |= {
        "distilbert": {"hidden_dim": 24, "activation": "relu"},
        "electra": {"intermediate_size": 24, "embedding_size": 8, "hidden_act": "relu"},
        "bert": {"intermediate_size": 24},
        "modernbert": {"intermediate_size": 24, "num_hidden_layers": 2, "local_attention": 8}
        | {f"{x}_token_id": tokenizer.pad_token_id for x in ("pad", "cls", "sep", "bos", "eos")},
    }.get(family, {"intermediate_size": 24, "type_vocab_size": 1, "hidden_act": "relu"})
    config = transformers.AutoConfig.for_model(family, **sizes | dict(settings))
    model = AUTO[head].from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder, **saving)
    tokenizer.model_max_length = 32
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def encoded(tokenizer, columns=(FIRSTS, SECONDS)):
    return tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")


def as_lists(inputs):
    return {name: array.tolist() for name, array in inputs.items()}


def as_tokens(inputs):
    ids, mask = inputs.input_ids.numpy(), inputs.attention_mask.numpy()
    types = np.asarray(inputs.get("token_type_ids", ids * 0))
    return Tokens(ids, types, np.indices(ids.shape)[1], mask)


def exported(folder, format_name="huggingface"):
    path = folder.with_name(format_name)
    path.mkdir()
    write_model(open_model(folder), path, ExportManifest(format_name), FIRSTS)
    return path


def reloaded(folder, head):
    model, report = AUTO[head].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def assert_same_after_export(folder, head, model, tokenizer):
    again, tokenizer_again = reloaded(exported(folder), head)
    inputs = encoded(tokenizer)
    assert type(again) is type(model)
    assert as_lists(encoded(tokenizer_again)) == as_lists(inputs)
    found, expected = again(**inputs)[0], model(**inputs)[0]
    real = inputs.attention_mask > 0 if expected.shape[1] == inputs.input_ids.shape[1] else ...
    np.testing.assert_allclose(found[real], expected[real], atol=1e-5)


@pytest.mark.parametrize(
    "family", ["roberta", "xlm-roberta", "distilbert", "electra", "modernbert"]
)
def test_a_sharded_masked_lm_matches_transformers_before_and_after_export(family, tmp_path):
    folder = tmp_path / "m"
    model, tokenizer = publish(folder, family, "MaskedLM", max_shard_size="8KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    ours = api.load(folder)
    for columns in ([FIRSTS], [FIRSTS, SECONDS]):
        assert as_lists(ours.tokenize(*columns)) == as_lists(encoded(tokenizer, columns))

    pretrained, inputs = open_model(folder), encoded(tokenizer)
    architecture, ops = pretrained.architecture, NumpyOps(pretrained.weights)
    states, real = MaskedLmHead()(ops, architecture, as_tokens(inputs)), inputs.attention_mask > 0
    logits = ops.decode(architecture.token_table, architecture.output_bias, states)
    np.testing.assert_allclose(logits[real], model(**inputs).logits[real].detach(), atol=1e-4)
    unused_rows = 40 - architecture.max_position_embeddings
    assert architecture.parameters + 16 * unused_rows == model.num_parameters()
    assert_same_after_export(folder, "MaskedLM", model, tokenizer)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "electra", "modernbert"])
def test_a_published_classifier_predicts_and_exports_as_in_transformers(family, tmp_path):
    folder = tmp_path / "m"
    model, tokenizer = publish(folder, family, "SequenceClassification")
    if family == "roberta":  # older ones hold a pooler that nothing reads
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        stored["roberta.pooler.dense.weight"] = np.zeros((16, 16), np.float32)
        safetensors.numpy.save_file(stored, folder / "model.safetensors")
    logits, ours = model(**encoded(tokenizer)).logits.detach(), api.load(folder)
    found = [row["probability_LABEL_1"] for row in ours.predict(FIRSTS, SECONDS)]
    assert found == pytest.approx(logits.softmax(-1)[:, 1].tolist(), abs=1e-4)
    assert_same_after_export(folder, "SequenceClassification", model, tokenizer)
    twin = keras.models.load_model(exported(folder, "keras") / "model.keras")
    np.testing.assert_allclose(twin(ours.tokenize(FIRSTS, SECONDS))["logits"], logits, atol=1e-4)


def test_a_rerankers_activation_is_followed_and_its_prompt_is_refused(tmp_path):
    publish(tmp_path, "bert", "SequenceClassification", labels=1)

    def scores(**stated):
        (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(stated))
        return np.array([x["prediction"] for x in api.load(tmp_path).predict(FIRSTS, SECONDS)])

    logits = scores(activation_fn="torch.nn.modules.linear.Identity")
    found = scores(activation_fn="torch.nn.modules.activation.Sigmoid")
    assert found == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)
    with pytest.raises(UserError, match="activation_fn=Tanh"):
        scores(activation_fn="torch.nn.modules.activation.Tanh")
    with pytest.raises(UserError, match="the default prompt 'query: '"):
        scores(prompts={"q": "query: "}, default_prompt_name="q")


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_onnx_and_saved_model_take_what_the_familys_tokenizer_gives(family, tmp_path):
    model, tokenizer = publish(tmp_path / "m", family, "Model")
    real = encoded(tokenizer).attention_mask.numpy() > 0
    inputs = {name: x.numpy().astype(np.int32) for name, x in encoded(tokenizer).items()}
    expected = model(**encoded(tokenizer)).last_hidden_state.detach()
    session = onnxruntime.InferenceSession(exported(tmp_path / "m", "onnx") / "onnx/model.onnx")
    (states,) = session.run(None, {name: x.astype(np.int64) for name, x in inputs.items()})
    np.testing.assert_allclose(states[real], expected[real], atol=1e-4)
    saved = tf.saved_model.load(str(exported(tmp_path / "m", "saved_model")))
    found = saved.serve(inputs["input_ids"], inputs["attention_mask"])
    np.testing.assert_allclose(found["last_hidden_state"][real], expected[real], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *[
            ("camembert", "TokenClassification"),
            ("bert", "QuestionAnswering"),
            ("roberta", "Model"),
        ],
        *[("modernbert", head) for head in ("TokenClassification", "QuestionAnswering", "Model")],
    ],
)
def test_other_heads_convert_both_ways(family, head, tmp_path):
    model, tokenizer = publish(tmp_path / "m", family, head)
    pretrained, inputs = open_model(tmp_path / "m"), encoded(tokenizer)
    _, outputs = named_outputs(pretrained, task_of(pretrained))
    found, *_ = outputs(NumpyOps(pretrained.weights), as_tokens(inputs)).values()
    output, real = model(**inputs), inputs.attention_mask > 0
    expected = torch.stack(output[:2], -1) if head == "QuestionAnswering" else output[0]
    np.testing.assert_allclose(found[real], expected[real].detach(), atol=1e-4)
    assert_same_after_export(tmp_path / "m", head, model, tokenizer)


def test_a_roberta_continues_by_masked_lm_alone_and_resumes_as_a_roberta(tmp_path):
    publish(tmp_path / "m", "roberta", "MaskedLM")
    run = tmp_path / "run"
    flags = {"input_file": SAMPLE, "output_dir": run, "init_checkpoint": tmp_path / "m"}
    assert "has no NSP head" in refusal("pretrain", objective="mlm_nsp", **flags)
    sizes = {"num_train_steps": 1, "train_batch_size": 2, "max_seq_length": 48}
    done = succeeds("pretrain", **flags, **sizes)
    assert "masked LM alone" in done.err
    assert "freshly" not in done.err
    shutil.rmtree(tmp_path / "m")
    succeeds("train", output_dir=run, num_train_steps=2)
    assert records(run, "eval")[-1]["nsp_loss"] is None

    succeeds("export", output_dir=run)
    model, tokenizer = reloaded(run / "export", "MaskedLM")
    assert (model.config.model_type, model.config.max_position_embeddings) == ("roberta", 50)
    text = "The ferry <mask> at seven."
    expected = transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)(text)
    assert [x.id for x in api.load(run).fill_mask(text)[0]] == [x["token"] for x in expected]


def test_an_electra_discriminator_is_fine_tuned_into_an_electra_classifier(tmp_path):
    publish(tmp_path / "m", "electra", "PreTraining")
    assert "has no generator_predictions" in refusal("fill_mask", "[MASK]", model=tmp_path / "m")
    run, table = tmp_path / "run", ROOT / "examples" / "topics.csv"
    flags = {"train_file": table, "output_dir": run, "num_train_steps": 2}
    succeeds("finetune", "--nobaseline", model=tmp_path / "m", **flags)
    model, tokenizer = reloaded(run / "export", "SequenceClassification")
    expected = model(**encoded(tokenizer, [FIRSTS[:2]])).logits.softmax(-1)[:, 0].tolist()
    column = f"probability_{model.config.id2label[0]}"
    found = [x[column] for x in api.load(run).predict(FIRSTS[:2])]  # the third is in windows
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_byte_level_tokenizer_is_read_from_its_older_files_and_knows_words(tmp_path):
    _, theirs = publish(tmp_path, "roberta", "Model")
    theirs.backend_tokenizer.model.save(str(tmp_path))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    pair = [FIRSTS[:2], SECONDS[:2]]
    assert as_lists(api.load(tmp_path).tokenize(*pair)) == as_lists(encoded(theirs, pair))

    tokenizer = open_model(tmp_path).tokenizer
    ids = tokenizer.encode_texts([" zqx 서울은 ฝน"]).ids
    words = np.split(ids, np.flatnonzero(tokenizer.starts_word[ids])[1:])
    assert [tokenizer.decode(word) for word in words] == [" zqx", " 서울은", " ", "ฝ", "น"]
    assert add_terms(tokenizer, ["zqx"]).encode_texts([" zqx"]).ids.tolist() == [len(tokenizer)]


def test_a_lost_shard_is_named(tmp_path):
    publish(tmp_path, "distilbert", "Model", max_shard_size="8KB")
    (lost := max(tmp_path.glob("model-*.safetensors"))).unlink()
    assert f"lacks {lost.name}" in refusal("fill_mask", "[MASK]", model=tmp_path)
