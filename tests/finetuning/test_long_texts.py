"""Every task on a small random ModernBERT with a byte-level tokenizer, beside transformers."""

import csv
import json
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import bertpre as api
from bertpre.dataset.sequences import Buckets
from bertpre.finetuning.objective import TaskObjective
from tests.helpers import (
    ENGLISH,
    ROOT,
    SAMPLE,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
)

EXAMPLES, WORDS = ROOT / "examples", ENGLISH.split()
LONG = " ".join(WORDS[:300])  # over 512 tokens, so its attention is in blocks
SHORT = [" ".join(WORDS[i : i + 3 + i % 5]) for i in range(0, 240, 6)]
QUICK = {"num_train_steps": 2, "learning_rate": 0.01, "baseline": False}
SPECIALS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("modernbert"), tokenizers.ByteLevelBPETokenizer()
    engine.train_from_iterator([ENGLISH], 500, 2, False, list(SPECIALS.values()))
    engine.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(engine.to_str()),
        model_max_length=8192,
        model_input_names=["input_ids", "attention_mask"],
        **SPECIALS,
    ).save_pretrained(folder)
    config = transformers.ModernBertConfig(
        vocab_size=500, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, local_attention=16, classifier_pooling="mean", pad_token_id=0,
        bos_token_id=2, cls_token_id=2, eos_token_id=3, sep_token_id=3,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.ModernBertForMaskedLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def table(folder, *columns):
    with (folder / "t.csv").open("w", newline="") as file:
        header = [*["sentence1", "sentence2"][: len(columns) - 1], "label"]
        csv.writer(file).writerows([header, *zip(*columns, strict=False)])
    return folder / "t.csv"


def tuned(published, folder, train_file, **flags):
    done = succeeds(
        "finetune", model=published, train_file=train_file, output_dir=folder, **QUICK | flags
    )
    assert not re.search("NSP|freshly initialised: head", done.out + done.err)
    return api.load(folder)


@torch.no_grad()
def theirs(folder, kind, *texts, **options):
    """transformers' outputs, and its inputs."""
    auto = getattr(transformers, f"AutoModel{kind}")
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, return_tensors="pt", **options
    )
    return model(inputs.input_ids, inputs.attention_mask), inputs


def probabilities(row):
    return [value for name, value in row.items() if name.startswith("probability_")]


def test_a_published_model_fills_and_embeds_a_long_text_whole(published):
    model, masked = api.load(published), f"{LONG}[MASK]"
    expected = theirs(published, "ForMaskedLM", masked)[0].logits[0, -2].softmax(-1)
    best = model.fill_mask(masked)[0][0]
    assert best[1:] == pytest.approx((expected.max().item(), expected.argmax().item()), abs=1e-4)
    text = transformers.AutoTokenizer.from_pretrained(published).decode([best.id])
    assert best.piece.replace("▁", " ") == text
    for length in (None, 128):
        outputs, inputs = theirs(published, "", LONG, truncation=True, max_length=length)
        assert inputs.input_ids.shape[1] == (length or len(model.encode(LONG))) != 512
        found = api.load(published, max_seq_length=length).embed([LONG, "A"])[0]
        np.testing.assert_allclose(found, outputs[0][0].mean(0), atol=1e-4)
    scored = succeeds("evaluate", model=published, input_file=SAMPLE / "english.txt").out
    assert "mlm_loss" in scored
    assert "nsp" not in scored


@pytest.mark.parametrize(
    ("task", "labels", "columns", "link"),
    [
        ("multi_label", ["a,b", "b", "c"], 1, torch.sigmoid),
        ("regression", [0.5, 1.25, 3.0], 2, lambda x: x),
    ],
    ids=["multi_label", "regression_of_pairs"],
)
def test_labels_of_whole_texts_are_those_of_transformers(
    published, task, labels, columns, link, tmp_path
):
    rows = table(tmp_path, *[SHORT, SHORT[::-1]][:columns], labels * 20)
    texts = [LONG, "And then?"][:columns]
    (row,) = tuned(published, tmp_path / "run", rows, task=task).predict(*texts)
    logits = theirs(tmp_path / "run/export", "ForSequenceClassification", *texts)[0].logits[0]
    np.testing.assert_allclose(probabilities(row) or row["prediction"], link(logits), atol=1e-4)


def test_windows_of_128_can_be_asked_for_and_a_length_past_the_limit_cannot(published, tmp_path):
    flags = {"train_file": table(tmp_path, [*SHORT, LONG], "ab" * 30), "max_seq_length": 128}
    (row,) = tuned(published, tmp_path / "run", windows=True, **flags).predict(LONG)
    options = {"truncation": True, "return_overflowing_tokens": True, "padding": True}
    outputs, inputs = theirs(tmp_path / "run/export", "ForSequenceClassification", LONG, **options)
    assert inputs.input_ids.shape[1] == 128
    logits = np.average(outputs.logits, axis=0, weights=inputs.attention_mask.sum(1))
    np.testing.assert_allclose(probabilities(row), torch.tensor(logits).softmax(-1), atol=1e-4)
    flags |= {"model": published, "output_dir": tmp_path / "other", "max_seq_length": 9000}
    assert "Use --max_seq_length=8192 or less" in refusal("finetune", **flags)


def test_tagging_puts_a_space_before_each_word_as_transformers_does(published, tmp_path, compiled):
    lines = (
        f"{word}\t{'NV'[len(word) % 2]}\n" + "\n" * (i % 6 == 5) for i, word in enumerate(WORDS)
    )
    (tmp_path / "t.conll").write_text("".join(lines))
    model = tuned(published, tmp_path / "run", tmp_path / "t.conll", task="token_classification")
    words = ["the", "ferry", ",", "late"]
    export = tmp_path / "run/export"
    outputs, inputs = theirs(export, "ForTokenClassification", words, is_split_into_words=True)
    spaced = transformers.AutoTokenizer.from_pretrained(published)(" the ferry , late")
    assert inputs.input_ids[0].tolist() == spaced.input_ids
    owners, scores = np.array(inputs.word_ids()), outputs.logits[0].log_softmax(-1).numpy()
    expected = [
        np.exp(x[:, x.sum(0).argmax()]).mean() for x in (scores[owners == i] for i in range(4))
    ]
    found = [entity["score"] for entity in model.predict("the ferry, late")[0]["entities"]]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_answer_is_found_in_a_long_context_read_whole(published, tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.tasks.answering.round", lambda x, _: x, raising=False)
    model = tuned(published, tmp_path / "run", EXAMPLES / "questions.jsonl")
    (row,) = model.predict("Who?", LONG)
    outputs, inputs = theirs(tmp_path / "run/export", "ForQuestionAnswering", "Who?", LONG)
    first, last = (inputs.char_to_token(0, at, 1) for at in (row["start"], row["end"] - 1))
    first -= inputs.tokens()[first - 1] == "Ġ"  # a word's space may be a token of its own
    may_be = torch.tensor([i == 0 or x == 1 for i, x in enumerate(inputs.sequence_ids())])
    start, end = (x[0].where(may_be, -torch.inf).softmax(-1) for x in outputs[:2])
    assert row["score"] == pytest.approx((start[first] * end[last]).item(), rel=1e-3)


def test_a_model_for_search_gives_the_vectors_of_transformers(published, tmp_path):
    found = tuned(published, tmp_path / "run", EXAMPLES / "pairs.csv").embed(LONG)[0]
    mean = theirs(tmp_path / "run/export", "", LONG)[0][0][0].mean(0)
    np.testing.assert_allclose(found, mean / mean.norm(), atol=1e-4)


def test_the_cnn_head_and_its_student_train(published, tmp_path):
    rows = table(tmp_path, SHORT, "ab" * 20)
    model = tuned(published, tmp_path / "run", rows, head="cnn", self_training=True)
    assert "student" in json.loads((tmp_path / "run/results.json").read_text())["self_training"]
    alone, padded = model.predict("A ferry")[0], model.predict(["A ferry", SHORT[4]])[0]
    assert probabilities(alone) == pytest.approx(probabilities(padded), abs=1e-5)


def test_short_rows_beside_a_long_one_are_trimmed_and_the_update_is_the_same(
    published, tmp_path, monkeypatch
):
    def written(name, texts):
        rows = [{"tokens": x, "tags": ["NV"[len(w) % 2] for w in x]} for x in map(str.split, texts)]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    lengths, outputs = set(), TaskObjective.outputs

    def noted(self, batch, key):
        lengths.add(batch.token_ids.shape[2])
        return outputs(self, batch, key)

    monkeypatch.setattr(TaskObjective, "outputs", noted)
    monkeypatch.setattr("bertpre.dataset.sequences._MUCH_PADDING", 1000)
    flags = {"train_batch_size": 4, "gradient_accumulation_steps": 4, "optimizer": "sgd"}
    flags |= {"train_file": written("t.jsonl", [*SHORT[:3], LONG]), "task": "token_classification"}
    flags |= {"eval_file": written("e.jsonl", SHORT[-4:])}
    tuned(published, tmp_path / "trimmed", **flags)
    assert min(lengths) == 128 < 512 < max(lengths)
    monkeypatch.setattr(Buckets, "trimmed_sizes", lambda self: {})
    tuned(published, tmp_path / "padded", **flags)
    assert_same_weights(*(last_weights(tmp_path / x) for x in ("trimmed", "padded")), 1e-6)


def test_a_model_from_scratch_has_no_nsp_anywhere_and_reads_the_length_it_was_trained_at(tmp_path):
    run, small = tmp_path / "run", {"hidden_size": 16, "num_hidden_layers": 2, "max_seq_length": 32}
    succeeds("prepare", input_file=SAMPLE, output_dir=run, architecture="modernbert", preset="toy")
    small |= {"num_attention_heads": 2, "train_batch_size": 4, "output_dir": run}
    plan = succeeds("train", "--dry_run", num_train_steps=2, **small).out
    assert 'objective = "mlm"' in plan
    assert "# architecture: ModernBERT" in plan
    for steps in (2, 3):
        assert "NSP" not in "".join(succeeds("train", num_train_steps=steps, **small)[1:])
    assert records(run, "eval")[-1]["step"] == 3
    page = (run / "report.html").read_text("utf-8")
    assert "nsp" not in page.lower().replace("transparent", "").replace("inspect", "")
    assert "<mark>[MASK]</mark>" in page
    assert "Layer 2, head 2" in page

    flags = {"model": run, "input_file": table(tmp_path, [LONG], "a")}
    flags |= {"output_file": tmp_path / "v.npy", "overwrite": True}
    assert "cut to 32 tokens" in succeeds("embed", **flags).err
    assert "was trained on up to 32 tokens" in succeeds("embed", max_seq_length=900, **flags).err
    flags = {"init_checkpoint": run, "input_file": SAMPLE, "output_dir": tmp_path / "longer"}
    assert "Use --max_seq_length=8192 or" in refusal("pretrain", max_seq_length=9000, **flags)
