import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

from bertpre.config import ReadingConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.predict import parts_of
from bertpre.read.tables import Table
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import guess_task, hold_out, make_task, split, task_class
from bertpre.tasks.base import Labelled

RNG = np.random.default_rng(0)
LOGITS, CLASSES = RNG.normal(size=(60, 3)), RNG.choice(3, 60, p=[0.6, 0.3, 0.1])
MANY_HOT = 1.0 * (RNG.random((60, 3)) < 0.4)


def task(name, labels="abc", loss=None, weights=None):
    return task_class(name)(TaskSpec(name, list(labels)), loss, weights)


def class_weights(name, labels, given, targets):
    own, data = task(name, labels, weights=given), Labelled([], targets, [])
    own.fit(data, data, None)
    return own.class_weights.tolist()


def opened(path):
    return Table.open(path, ReadingConfig(), "train_file")


def test_losses_are_those_of_pytorch():
    weights = np.float32([1, 2, 5])
    x, w, many = map(torch.Tensor, (LOGITS, weights, MANY_HOT))
    classes, binary = torch.tensor(CLASSES), functional.binary_cross_entropy_with_logits
    for name, loss, targets, expected in [
        ("classification", "", CLASSES[:, None], functional.cross_entropy(x, classes, w)),
        (
            "classification",
            "binary_cross_entropy",
            CLASSES[:, None],
            binary(x, functional.one_hot(classes).float(), pos_weight=w),
        ),
        ("multi_label", "", many.numpy(), binary(x, many, pos_weight=w)),
        ("regression", "", many.numpy(), functional.mse_loss(x, many)),
        ("regression", "l1", many.numpy(), functional.l1_loss(x, many)),
    ]:
        found = task(name, loss=loss)
        found.class_weights = weights
        mean = np.mean(found.loss(x.numpy(), targets)) / np.mean(found.example_weights(targets))
        assert mean == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(UserError, match="--loss=mse does not suit classification"):
        task("classification", loss="mse")


def test_class_metrics_and_weights_are_those_worked_out_by_hand():
    classification, true = task("classification", "abcd"), np.array([[0], [0], [0], [1], [2]])
    found = classification.metrics(np.eye(4)[[0, 0, 1, 1, 0]], true)
    assert found["accuracy"] == 3 / 5
    assert found["macro_f1"] == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)  # d never occurs
    assert found["per_class"]["b"] == {"precision": 0.5, "recall": 1, "f1": 2 / 3, "support": 1}
    assert found["per_class"]["d"] == {"precision": 0, "recall": 0, "f1": 0, "support": 0}
    assert found["confusion_matrix"] == [[2, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
    assert classification.constant_score(found) == 3 / 5
    always = metrics.f1_score(true, [0] * 5, average="macro")
    weighted = task("classification", "abcd", weights="balanced")
    assert weighted.constant_score(found) == pytest.approx(always)
    balanced = class_weights("classification", "abc", "balanced", true)
    assert balanced == pytest.approx([5 / 9, 5 / 3, 5 / 3])
    assert class_weights("classification", "abc", "c=3, a=0.5", true) == [0.5, 1, 3]


def test_multi_label_and_regression_metrics_are_those_worked_out_by_hand():
    multi_label, true = task("multi_label", "ab"), np.array([[0, -1], [0, 1], [-1, -1]])
    found = multi_label.metrics(np.array([[1, -1], [1, -1], [1, -1]]), true)
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx((1 / 3, (0.8 + 0) / 2))
    assert found["confusion_matrix"] == [[[0, 1], [0, 2]], [[2, 0], [1, 0]]]
    assert multi_label.constant_score(found) == pytest.approx((0.8 + 0.5) / 2)
    assert class_weights("multi_label", "ab", "balanced", true) == [0.5, 2]
    assert multi_label.training_targets(true).tolist() == [[1, 0], [1, 1], [0, 0]]
    assert task("multi_label").never_held_out(true[::-1]).tolist() == [1, 1, 0]

    values, cubes = np.array([[1.0], [2], [3]]), np.array([[1.0], [8], [27]])
    pearson = np.corrcoef(values[:, 0], cubes[:, 0])[0, 1]
    expected = {"pearson": pearson, "spearman": 1, "mse": (36 + 576) / 3}
    assert task("regression", "y").metrics(values, cubes) == pytest.approx(expected)


def described(tmp_path, values, name=None):
    (tmp_path / "t.tsv").write_text("text\tlabel\n" + "".join(f"some words\t{x}\n" for x in values))
    found = opened(tmp_path / "t.tsv")
    chosen = name or guess_task(found)
    return chosen, task_class(chosen).find_labels(found, ["label"], is_guessed=not name)


def test_the_task_follows_from_the_labels_or_is_asked_for(tmp_path):
    assert described(tmp_path, ["10", "2", "2.0", " 2"]) == ("classification", ["2", "10"])
    assert (
        described(tmp_path, ["1", "2.5"])[0] == described(tmp_path, ["1", "2,5"])[0] == "regression"
    )
    assert described(tmp_path, ["a,b", "['c', 'a']"], "multi_label")[1] == ["a", "b", "c"]
    for ambiguous in (range(50), ["a", "b", "a,b"], ["4,750", "5,000"]):
        with pytest.raises(UserError, match="--task="):
            described(tmp_path, ambiguous)


def targets_of(tmp_path, values):
    name, names = described(tmp_path, values)
    found = opened(tmp_path / "t.tsv")
    return name, names, task(name, names).read_targets(found, ["label"]).tolist()


def test_lists_of_labels_are_read_by_name_and_lists_of_flags_by_place(tmp_path):
    expected = [[0, -1], [1, 2]]
    by_name, by_place = ["['a']", "['b' 'c']"], ["[1, 0, 0]", "[0. 1. 1.]"]
    assert targets_of(tmp_path, by_name) == ("multi_label", ["a", "b", "c"], expected)
    assert targets_of(tmp_path, by_place) == ("multi_label", ["0", "1", "2"], expected)
    with pytest.raises(UserError, match="looks like several"):
        described(tmp_path, ["1", "2", "3", "1,2", "2,3"])
    with pytest.raises(UserError, match="line 4: the list has another length"):
        described(tmp_path, [*by_place, "[]"])
    assert described(tmp_path, ["[0, 10]", "[10, 20]"])[0] == "classification"
    assert described(tmp_path, ["2", "5", "2,5"])[0] == "regression"


def test_a_missing_value_among_numbered_labels_is_no_class(tmp_path):
    with pytest.raises(UserError, match="line 4: the label 'NA' stands for a missing value"):
        targets_of(tmp_path, ["0", "1", "NA"])
    assert described(tmp_path, ["0", "1", "NA"], "classification")[1] == ["0", "1", "NA"]
    assert described(tmp_path, ["EU", "NA"])[1] == ["EU", "NA"]


@pytest.mark.parametrize(
    ("row", "label_column", "task"),
    [
        ({"question": "Is it late?", "answer": "yes"}, "answer", "classification"),
        ({"question": "Is it late?", "answer": "The ferry is late."}, "", "embedding"),
        ({"text": "To Oslo", "label": "book", "entities": [[3, 7, "CITY"]]}, "", "classification"),
        ({"text": "To Oslo", "label": [[3, 7, "CITY"]]}, "", "token_classification"),
        ({"tokens": ["To", "Oslo"], "label": "O B-CITY"}, "label", "token_classification"),
    ],
)
def test_a_table_with_one_label_a_row_is_classified_whatever_else_it_holds(
    tmp_path, row, label_column, task
):
    (path := tmp_path / "t.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    assert guess_task(opened(path), label_column) == task


@pytest.mark.parametrize(
    ("task", "row", "texts"),
    [
        (
            "token_classification",
            {"text": "Hi, Bo.", "tokens": ["Hi", "Bo"], "tags": [0, 1]},
            ["Hi, Bo."],
        ),
        ("token_classification", {"id": 7, "tokens": list("서울에 간다")}, ["서울에 간다"]),
        (
            "token_classification",
            {"tokens": ["กรุงเทพ", "เป็น"], "tags": ["B-X", "O"]},
            ["กรุงเทพเป็น"],
        ),
        ("question_answering", {"passage": " Here.", "query": "Where?"}, ["Where?", " Here."]),
    ],
)
def test_rows_to_predict_on_stay_whole_and_are_read_as_in_training(tmp_path, task, row, texts):
    kind = task_class(task)
    task = kind(TaskSpec(task, ["O"], text_columns=list(kind.input_columns)))
    (path := tmp_path / "t.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    for table in (opened(path), Table.of_items([row] * 2, "texts")):
        parts = parts_of(task.as_inputs(table), task.text_columns, task.texts)
        assert list(parts) == [([row] * 2, [[text] * 2 for text in texts])]


def trained_on(path, label_column=None):
    """The task as a run stores it, and the training table with its examples."""
    name = guess_task(table := opened(path), label_column or "")
    spec, rows = task_class(name).from_table(
        table, name, TaskConfig(label_column=label_column), None
    )
    return make_task(TaskSpec(**json.loads(json.dumps(vars(spec))))), table, rows


@pytest.mark.parametrize("label_column", ["", "war,money,sport", "Money,SPORT,war"])
def test_columns_of_labels_are_matched_by_name(tmp_path, label_column):
    (tmp_path / "a.csv").write_text("text,sport,money,war\nA late goal,1,0,0\nA new tax,0,1,1\n")
    (tmp_path / "b.csv").write_text("war,text,money,sport\n0,A fine goal,0,1\n1,A war tax,1,0\n")
    own, _, _ = trained_on(tmp_path / "a.csv", "sport,money,war")
    found = own.read(opened(tmp_path / "b.csv"), label_column)
    assert list(map(own.label_of, found.targets)) == [["sport"], ["money", "war"]]


def test_columns_that_are_not_the_models_labels_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("text,sport,war,art\nA late goal,1,0,0\nA new tax,0,1,1\n")
    own, _, _ = trained_on(tmp_path / "a.csv", "sport,war")
    with pytest.raises(UserError, match="labels are sport, war, and these columns are sport, art"):
        own.read(opened(tmp_path / "a.csv"), "sport,art")


def nested_tags(path, outer, inner):
    rows = zip(["Bank", "of", "Oslo", "fell"], outer.split(), inner.split(), strict=True)
    sentence = "".join(f"{n}\t{word}\t{a}\t{b}\n" for n, (word, a, b) in enumerate(rows, 1))
    path.write_text(f"{sentence}\n" * 3 + "1\tIn\tO\tO\n2\tOslo\tB-LOC\tO\n")
    return path


@pytest.mark.parametrize(("label_column", "span"), [(None, (0, 12, "ORG")), ("4", (8, 12, "LOC"))])
@pytest.mark.parametrize("inner", ["O O B-LOC O", "O O B-PART O", "O O O O"])
def test_of_nested_tags_one_column_is_read_in_every_file(tmp_path, label_column, span, inner):
    path = nested_tags(tmp_path / "train.tsv", "B-ORG I-ORG I-ORG O", "O O B-LOC O")
    own, table, rows = trained_on(path, label_column)
    other = nested_tags(tmp_path / "dev.tsv", "B-ORG I-ORG I-ORG O", inner)
    train, heldout = split(own, table, rows, other, None)
    assert train.targets[0].spans == [span]
    inside = [(8, 12, tag[2:]) for tag in inner.split() if tag != "O"]
    assert heldout.targets[0].spans == (inside if label_column else [span])


def test_a_tenth_is_held_out_and_copies_and_rare_labels_stay_in_training():
    texts = [f"text {n // 2}{' ' * (n % 2)}" for n in range(400)]
    labels = np.where(np.arange(400) < 200, np.arange(400) // 2, 0)[:, None]
    held = hold_out(task("classification"), Labelled([texts], labels, texts))
    assert held.sum() == 40
    assert (held[::2] == held[1::2]).all()
    assert not held[:200].any()
