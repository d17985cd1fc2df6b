"""Each task with no optional flag, from a file to transformers. Scores are on new rows."""

import functools
import json
import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sklearn.metrics import f1_score

import bertpre as api
from bertpre.config import TASKS
from bertpre.run import Run
from bertpre.tasks import hold_out, make_task, training_file
from tests.helpers import ENGLISH, SAMPLE, refusal, serve, succeeds

pytestmark = pytest.mark.compiled

WORDS = sorted(set(re.findall(r"\b[a-z]{4,5}\b", ENGLISH)))
KEYS, FILLERS = WORDS[:20], WORDS[20:50]
TOPICS = dict(zip(["air", "land", "sea"], KEYS, strict=False))
ENTITIES = {"PER": ["Mara Lind", "Ivo", "Ada Berg"], "LOC": ["Oslo", "Busan", "New York"]}


def sentence(rng, *words):
    words = [*words, *rng.choices(FILLERS, k=4)]
    return " ".join(rng.sample(words, len(words)))


def classification(rng):
    topic = rng.choice(list(TOPICS))
    return {"text": sentence(rng, TOPICS[topic]), "label": topic}


def multi_label(rng):
    labels = [name for name in TOPICS if rng.random() < 0.4]
    return {"text": sentence(rng, *map(TOPICS.get, labels)), "labels": labels}


def regression(rng):
    level = rng.randrange(3)
    first, second = rng.choice(FILLERS), sentence(rng, KEYS[level])
    return {"sentence1": first, "sentence2": second, "score": 1000.5 + 200 * level}


def token_classification(rng):
    names = {kind: rng.choice(choices) for kind, choices in ENTITIES.items()}
    tokens, tags = sentence(rng, *names.values()).split(), {}
    for kind, name in names.items():
        tags |= {word: f"{'I' if i else 'B'}-{kind}" for i, word in enumerate(name.split())}
    return {"tokens": tokens, "ner_tags": [tags.get(word, "O") for word in tokens]}


def question_answering(rng):
    context = sentence(rng, answer := rng.choice(ENTITIES["LOC"]))
    answers = {"text": [answer], "answer_start": [context.index(answer)]}
    return {"question": "Where?", "context": context, "answers": answers}


def embedding(rng):
    """A query shares no word with its passage."""
    topic = rng.randrange(10)
    return {"anchor": sentence(rng, *[KEYS[topic]] * 3), "positive": KEYS[10 + topic]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Tuned(NamedTuple):
    run: Path
    printed: str
    results: dict
    new_rows: list
    new_file: Path


@pytest.fixture(scope="module", autouse=True)
def few_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bertpre.finetuning.self_training._TEXTS_PER_ROW", 1)
        patch.setattr("bertpre.train.FEWEST_STEPS_BETWEEN_EVALUATIONS", 100)
        yield


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    """Gives a task's run. Only multi-label has the rows that self-training needs by default."""

    @functools.cache
    def run_of(task):
        folder, rng = tmp_path_factory.mktemp(task), random.Random(0)
        made = (globals()[task](rng) for _ in range(400 if task == "multi_label" else 250))
        rows = list({str(row): row for row in made}.values())
        if task == "multi_label":  # some labels are lost, so that the thresholds matter
            rows[50::10] = [row | {"labels": []} for row in rows[50::10]]
        train, run = write_rows(folder / "train.jsonl", rows[50:]), folder / "run"
        with pytest.MonkeyPatch.context() as patch:
            if task == "multi_label":  # it stands for a large table
                patch.setattr("bertpre.finetuning.data.MOST_CROSS_VALIDATED", 0)
            done = succeeds("finetune", model=trained, train_file=train, output_dir=run)
        results = json.loads((run / "results.json").read_text())
        return Tuned(run, done.out, results, rows[:50], write_rows(folder / "new.jsonl", rows[:50]))

    return run_of


def evaluated(run, path, **flags):
    return json.loads(succeeds("evaluate", "--json", model=run, input_file=path, **flags).out)


def card(run):
    """What the model card's example defines."""
    code = re.search(r"```python\n(.*?)```", (run / "export" / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(run / "export")), names := {})
    return names


def predicted(run, path):
    succeeds("predict", "--overwrite", model=run, input_file=path, output_file=run / "out.jsonl")
    return [json.loads(line) for line in (run / "out.jsonl").read_text("utf-8").split("\n")[:-1]]


LEAST_SCORES = {
    "classification": ("accuracy", 0.95),
    "multi_label": ("macro_f1", 0.85),
    "regression": ("pearson", 0.95),
    "token_classification": ("entity_f1", 0.95),
    "question_answering": ("exact_match", 0.95),
    "embedding": ("ndcg_at_10", 0.75),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_task_is_recognised_and_learned(tuned, task):
    run, _, results, _, new_file = tuned(task)
    assert results["task"] == task
    scores, (name, least) = evaluated(run, new_file), LEAST_SCORES[task]
    assert "overlap" not in scores
    assert scores[name] > least
    assert scores["baseline"]["name"] == results["baseline"]["name"]
    assert results["baseline"]["name"] in (run / "report.html").read_text("utf-8")
    assert ("self_training" in results) == (task == "multi_label")


def held_out(run):
    """Those rows of its training file."""
    task = make_task(Run(run).manifest.task_head)
    table, labelled, _ = training_file(Run(run), task)
    return [row for row, held in zip(table.rows, hold_out(task, labelled), strict=True) if held]


@pytest.mark.parametrize("task", TASKS)
def test_evaluate_gives_the_runs_scores_on_its_held_out_rows(tuned, task, tmp_path):
    run, _, results, _, _ = tuned(task)
    scores = evaluated(run, write_rows(tmp_path / "held.jsonl", held_out(run)))
    if task in ("classification", "regression"):  # it ended by learning from those rows too
        assert scores["on_training_data"]
        assert results["train_rows"] == results["cross_validation"]["rows"]
        return
    assert scores["eval_rows"] == results["eval_rows"]
    for name in results["intervals"]:
        # Rows with one label nearly tie, so rounding may change their ranks.
        tolerance = 0.01 if name == "spearman" else 1e-3 * results[name]
        assert scores[name] == pytest.approx(results[name], abs=tolerance)


def test_the_summary_the_results_and_the_card_give_the_exported_models_macro_f1(tuned):
    run, printed, results, _, _ = tuned("multi_label")
    rows = held_out(run)
    found = [row["prediction"] for row in api.load(run / "export").predict(rows)]
    true, found = (
        [[name in labels for name in TOPICS] for labels in column]
        for column in ([row["labels"] for row in rows], found)
    )
    expected = f1_score(true, found, average="macro")
    assert expected < 1
    assert set(results["thresholds"].values()) != {0.5}
    assert results["macro_f1"] == pytest.approx(expected)
    said = re.compile(r"macro-F1 ([\d.]+%)")
    assert said.findall((run / "export" / "README.md").read_text()) == [f"{expected:.1%}"]
    assert said.findall(printed)[:2] == [f"{expected:.1%}"] * 2  # the summary, and the verdict
    assert f"{results['self_training']['first']['macro_f1']:.1%}" in said.findall(printed)


def test_columns_of_labels_are_matched_by_name(tuned, tmp_path):
    run, _, _, rows, new_file = tuned("multi_label")
    wide = [{"text": x["text"]} | {k: int(k in x["labels"]) for k in TOPICS} for x in rows]
    found = evaluated(run, write_rows(tmp_path / "t.jsonl", wide), label_column="sea,air,land")
    assert found["per_class"] == evaluated(run, new_file)["per_class"]


def test_odd_text_gets_one_result_in_a_list_a_table_a_file_onnx_and_transformers(tuned, tmp_path):
    run, air, sea = tuned("classification").run, TOPICS["air"], TOPICS["sea"]
    texts = [
        f"\ufeff{air[:2]}\x1b{air[2:]} {sea}",
        f" {air}\u00a0\t\x00{sea}\r\n",
        f"\x1b[31m{air}\x1b[0m cafe\u0301 \u1112\u1161\u11ab {sea}",
        f"{air} [SEP] {sea}",
        f"[CLS]{sea}[MASK] <s> [PAD] {air}",
        "",
    ]
    model, rows = api.load(run), [{"text": text} for text in texts]
    classify = card(run)["model"]
    for text in texts:
        ids = classify.tokenizer(text)["input_ids"]
        assert model.encode(text) == model.tokenize(text)["input_ids"][0].tolist() == ids
        assert not set(ids[1:-1]) & set(classify.tokenizer.all_special_ids)
    assert model.encode(texts[0]) == model.encode(texts[1]) == model.encode(f"{air} {sea}")

    expected = [(x["label"], pytest.approx(x["score"], abs=1e-5)) for x in classify(texts)]
    in_file = predicted(run, write_rows(tmp_path / "odd.jsonl", rows))
    for found in (model.predict(texts), model.predict(rows), in_file):
        assert [(x["prediction"], x[f"probability_{x['prediction']}"]) for x in found] == expected
    assert serve(run)(texts) == expected
    np.testing.assert_array_equal(model.embed(texts), model.embed(rows))


def test_regression_on_pairs_exports_in_the_labels_own_units(tuned):
    run, _, _, rows, new_file = tuned("regression")
    assert "Pearson correlation" in (run / "report.html").read_text("utf-8")
    code = re.search(r"```python\n(.*)\n(.*?)\n```", (run / "export/README.md").read_text(), re.S)
    names = card(run)
    (ours,) = api.load(run).predict(["The first text"], ["The second"])
    assert eval(code[2], names)["score"] == pytest.approx(ours["prediction"], rel=1e-5)
    pairs = [{"text": x["sentence1"], "text_pair": x["sentence2"]} for x in rows]
    errors = np.subtract([x["score"] for x in names["model"](pairs)], [x["score"] for x in rows])
    assert np.abs(errors).mean() < 50  # the labels are 200 apart
    assert evaluated(run, new_file)["mse"] == pytest.approx(np.mean(errors**2), rel=1e-3)


def test_tags_are_those_of_the_pipeline_and_of_onnx(tuned):
    run, _, _, rows, new_file = tuned("token_classification")
    assert "Tagged examples" in (run / "report.html").read_text("utf-8")
    texts = [" ".join(x["tokens"]) for x in rows]
    entities = predicted(run, new_file)[0]["entities"]
    assert len(entities) == 2
    theirs = [(x["entity_group"], x["end"]) for x in card(run)["model"](texts[0])]
    assert theirs == [(x["type"], x["end"]) for x in entities]

    text = "\u200e  " + "\n ".join(texts[:20])  # many windows long
    (found,) = api.load(run).predict([text])
    assert all(text[x["start"] : x["end"]] == x["text"] for x in found["entities"])
    assert found["entities"][-1]["end"] > 0.8 * len(text)
    (served,) = serve(run)([text])
    assert served["entities"] == [pytest.approx(x, abs=1e-4) for x in found["entities"]]


def test_answers_are_slices_of_the_context_and_the_exports_give_the_same(tuned):
    run, _, results, _, new_file = tuned("question_answering")
    assert results["f1"] > results["baseline"]["f1"]
    rows = predicted(run, new_file)
    assert all(x["context"][x["start"] : x["end"]] == x["prediction"] for x in rows)
    pairs = [(x["question"], x["context"]) for x in rows[:5]]
    assert [x["prediction"] for x in serve(run)(pairs)] == [x["prediction"] for x in rows[:5]]
    assert api.load(run).predict(rows[:1])[0]["prediction"] == rows[0]["prediction"]

    names = card(run)
    succeeds("export", output_dir=run, format="keras")
    inputs = {name: x.numpy().astype("int32") for name, x in names["inputs"].items()}
    logits = keras.models.load_model(run / "export_keras" / "model.keras")(inputs)["logits"]
    np.testing.assert_allclose(logits[..., 1], names["found"].end_logits.detach(), atol=1e-4)


def test_embeddings_improve_and_the_export_states_how_to_get_them(tuned, tmp_path):
    run, _, results, _, _ = tuned("embedding")
    assert results["ndcg_at_10"] > results["starting_model"]["ndcg_at_10"] + 0.2
    export, texts = run / "export", ["A ferry"]
    inputs = transformers.AutoTokenizer.from_pretrained(export)(texts, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(export)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize(states.mean(1)).detach()
    published = shutil.copytree(export, tmp_path / "p", ignore=shutil.ignore_patterns("bertpre.*"))
    for embed in (
        api.load(run).embed,
        api.load(published).embed,
        SentenceTransformer(str(export)).encode,
        serve(run),
    ):
        np.testing.assert_allclose(embed(texts), expected, atol=1e-5)
    flags = {"init_checkpoint": published, "input_file": SAMPLE, "output_dir": tmp_path / "r"}
    assert "--task=embedding" in refusal("pretrain", "--dry_run", **flags)
