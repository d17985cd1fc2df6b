import numpy as np
import pytest
import scipy.stats
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.export.saved import TaskHead
from bertpre.finetune import labels, table
from bertpre.finetune.examples import Buckets
from bertpre.finetune.scores import constant_guess, score
from bertpre.finetune.task import LOSSES

RNG = np.random.default_rng(0)
LOGITS, CLASSES = RNG.normal(size=(60, 3)), RNG.choice(3, 60, p=[0.6, 0.3, 0.1])
ONE_HOT, MANY_HOT = np.eye(3)[CLASSES], 1.0 * (RNG.random((60, 3)) < 0.4)


def test_losses_are_those_of_pytorch():
    weights = np.array([1.0, 2.0, 5.0])
    x, w, many = map(torch.tensor, (LOGITS, weights, MANY_HOT))
    expected = {
        "cross_entropy": (
            ONE_HOT,
            functional.cross_entropy(x, torch.tensor(CLASSES), w, reduction="sum") / 60,
        ),
        "binary_cross_entropy": (
            MANY_HOT,
            functional.binary_cross_entropy_with_logits(x, many, pos_weight=w),
        ),
        "mse": (MANY_HOT, functional.mse_loss(x, many)),
        "l1": (MANY_HOT, functional.l1_loss(x, many)),
    }
    for name, (targets, loss) in expected.items():
        assert np.mean(LOSSES[name](LOGITS, targets, weights)) == pytest.approx(loss.item())


def test_scores_and_balanced_weights_are_those_of_scikit_learn_and_scipy():
    head = TaskHead("classification", list("abc"))
    found, guesses = score(LOGITS, ONE_HOT, head), LOGITS.argmax(axis=1)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(CLASSES, guesses))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(CLASSES, guesses, average="macro"))
    assert found["confusion_matrix"] == metrics.confusion_matrix(CLASSES, guesses).tolist()
    always = metrics.f1_score(CLASSES, [0] * 60, average="macro")
    assert constant_guess(found, "macro_f1") == pytest.approx(always)
    assert constant_guess(found, "accuracy") == pytest.approx(np.mean(CLASSES == 0))
    expected = compute_class_weight("balanced", classes=np.arange(3), y=CLASSES)
    np.testing.assert_allclose(labels.class_weights("balanced", head, ONE_HOT), expected, rtol=1e-6)
    assert labels.class_weights("c=3, a=0.5", head, ONE_HOT).tolist() == [0.5, 1, 3]

    found = score(LOGITS, MANY_HOT, TaskHead("multi_label", list("abc")))
    assert found["macro_f1"] == pytest.approx(
        metrics.f1_score(MANY_HOT, LOGITS > 0, average="macro")
    )
    assert (
        found["confusion_matrix"]
        == metrics.multilabel_confusion_matrix(MANY_HOT, LOGITS > 0).tolist()
    )

    always = metrics.f1_score(MANY_HOT, np.ones_like(MANY_HOT), average="macro")
    assert constant_guess(found, "macro_f1") == pytest.approx(always)

    found = score(LOGITS, 1.0 * CLASSES[:, None], TaskHead("regression", ["y"]))
    assert found["pearson"] == pytest.approx(scipy.stats.pearsonr(LOGITS[:, 0], CLASSES)[0])
    assert found["spearman"] == pytest.approx(scipy.stats.spearmanr(LOGITS[:, 0], CLASSES)[0])


def described(tmp_path, values, task=None):
    (tmp_path / "t.tsv").write_text("text\tlabel\n" + "".join(f"some words\t{x}\n" for x in values))
    found = table.read_table(str(tmp_path / "t.tsv"), ReadingConfig(), "train_file")
    return labels.describe_task(found, ["label"], task)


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


def targets_of(tmp_path, values):
    task, names = described(tmp_path, values)
    found = table.read_table(str(tmp_path / "t.tsv"), ReadingConfig(), "train_file")
    return task, names, labels.read_targets(found, ["label"], TaskHead(task, names)).tolist()


def test_lists_of_labels_are_read_by_name_and_lists_of_flags_by_place(tmp_path):
    expected = [[1, 0, 0], [0, 1, 1]]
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
