import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

from bertpre.config import ReadingConfig
from bertpre.dataset.sequences import Buckets
from bertpre.errors import UserError
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import guess_task, task_class

RNG = np.random.default_rng(0)
LOGITS, CLASSES = RNG.normal(size=(60, 3)), RNG.choice(3, 60, p=[0.6, 0.3, 0.1])
MANY_HOT = 1.0 * (RNG.random((60, 3)) < 0.4)


def task(name, labels="abc", loss=""):
    return task_class(name)(TaskSpec(name, list(labels)), loss)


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
        mean = np.mean(found.loss(x.numpy(), targets, weights))
        mean /= np.mean(found.example_weights(targets, weights))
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
    assert classification.constant_score(found, "accuracy") == 3 / 5
    always = metrics.f1_score(true, [0] * 5, average="macro")
    assert classification.constant_score(found, "macro_f1") == pytest.approx(always)
    weights = task("classification").class_weights
    np.testing.assert_allclose(weights("balanced", true), [5 / 9, 5 / 3, 5 / 3], rtol=1e-6)
    assert weights("c=3, a=0.5", true).tolist() == [0.5, 1, 3]


def test_multi_label_and_regression_metrics_are_those_worked_out_by_hand():
    multi_label, true = task("multi_label", "ab"), np.array([[0, -1], [0, 1], [-1, -1]])
    found = multi_label.metrics(np.array([[1, -1], [1, -1], [1, -1]]), true)
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx((1 / 3, (0.8 + 0) / 2))
    assert found["confusion_matrix"] == [[[0, 1], [0, 2]], [[2, 0], [1, 0]]]
    assert multi_label.constant_score(found, "macro_f1") == pytest.approx((0.8 + 0.5) / 2)
    assert multi_label.class_weights("balanced", true).tolist() == [0.5, 2]
    assert multi_label.training_targets(true).tolist() == [[1, 0], [1, 1], [0, 0]]
    assert task("multi_label").never_held_out(true[::-1]).tolist() == [1, 1, 0]

    values, cubes = np.array([[1.0], [2], [3]]), np.array([[1.0], [8], [27]])
    pearson = np.corrcoef(values[:, 0], cubes[:, 0])[0, 1]
    expected = {"pearson": pearson, "spearman": 1, "mse": (36 + 576) / 3}
    assert task("regression", "y").metrics(values, cubes) == pytest.approx(expected)
    assert task("regression", "y").metrics(0 * values, cubes)["pearson"] is None


def described(tmp_path, values, name=None):
    (tmp_path / "t.tsv").write_text("text\tlabel\n" + "".join(f"some words\t{x}\n" for x in values))
    found = table.read_table(str(tmp_path / "t.tsv"), ReadingConfig(), "train_file")
    chosen = name or guess_task(found, ["label"])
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


def test_buckets_show_each_example_once_an_epoch_in_few_shapes():
    lengths = np.clip(RNG.exponential(15, 5001).astype(int), 3, 128)
    buckets = Buckets(lengths, np.arange(1, 5001), 32, seed=1)
    first, second = ([buckets(epoch * 157 + step) for step in range(157)] for epoch in (0, 1))
    for epoch in (first, second):
        assert sorted(i for batch, _ in epoch for i in batch if i >= 0) == list(range(1, 5001))
        assert all(lengths[batch[batch >= 0]].max() <= length for batch, length in epoch)
    assert len({length for _, length in first + second}) <= 4
    assert np.mean([length for _, length in first]) < 0.3 * lengths.max()
    assert first[0][0].tolist() != second[0][0].tolist()


def test_buckets_have_more_shapes_where_padding_costs_more_than_compiling():
    lengths = np.repeat(np.arange(10, 90, 10), 3200)

    def shapes(cost):
        return Buckets(lengths, np.arange(len(lengths)), 8, 1, cost).shapes

    # One more shape saves 10 tokens for each of nearly 3,200 examples.
    assert shapes(20_000) == list(range(10, 90, 10))
    assert len(shapes(40_000)) <= 4


def targets_of(tmp_path, values):
    name, names = described(tmp_path, values)
    found = table.read_table(str(tmp_path / "t.tsv"), ReadingConfig(), "train_file")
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
    ("name", "content", "texts"),
    [
        ("t.txt", "Paris, France\nRio, Brazil\nLima, Peru\n", None),
        ("t.csv", 'text\nthe first\n""\nthe third\n""\n', ["the first", "", "the third"]),
        ("t.csv", "id,text\n1,the first\n,\n3,the third\n,\n", ["the first", "", "the third"]),
        ("t.tsv", "id\ttext\n1\tthe first\n\t\n3\tthe third\n", ["the first", "", "the third"]),
        (
            "t.txt",
            "id, tweet\n1, the very first one\n2, the very next one\n",
            ["the very first one", "the very next one"],
        ),
        (
            "t.csv",
            "By,Kim,on,Monday\nid,text,2020,label\n1,the very first,5,a\n",
            ["the very first"],
        ),
        ("t.json", '{"text":{"0":"the first","1":"the next"}}', ["the first", "the next"]),
        (
            "t.csv",
            "id,tweet,kind\na1,It was dull and long.,x\na2,Loved every minute of it.,review\n",
            ["It was dull and long.", "Loved every minute of it."],
        ),
    ],
)
def test_texts_to_label_line_up_with_their_input(tmp_path, name, content, texts):
    (tmp_path / name).write_text(content)
    found = table.read_table(str(tmp_path / name), ReadingConfig(), "input_file", True)
    assert found.texts(table.choose_text_columns(found, [])) == [texts or content.splitlines()]


@pytest.mark.parametrize(
    ("row", "label_column", "task"),
    [
        ({"question": "Is it late?", "answer": "yes"}, "answer", ""),
        ({"question": "Is it late?", "answer": "The ferry is late."}, "", "embedding"),
        ({"text": "To Oslo", "label": "book", "entities": [[3, 7, "CITY"]]}, "", ""),
        ({"text": "To Oslo", "label": [[3, 7, "CITY"]]}, "", "token_classification"),
        ({"tokens": ["To", "Oslo"], "label": "O B-CITY"}, "label", "token_classification"),
    ],
)
def test_a_table_with_one_label_a_row_is_classified_whatever_else_it_holds(
    tmp_path, row, label_column, task
):
    (path := tmp_path / "t.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    assert claimed_task(path, ReadingConfig(), label_column) == task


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
    for found in (
        inputs.from_file(str(path), ReadingConfig(), task),
        inputs.from_memory([row] * 2, task=task),
    ):
        assert list(found.parts) == [([row] * 2, [[text] * 2 for text in texts])]
