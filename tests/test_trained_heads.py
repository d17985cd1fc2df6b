"""Which trained heads a new run keeps, and what they then predict."""

from types import SimpleNamespace

import numpy as np
import pytest

from bertpre.adapt import fitting_head
from bertpre.run.checkpoints import TaskSpec

NAMES = ["classifier.weight", "classifier.bias"]


def outputs(theirs, ours, scale=(0.0, 1.0)):
    """For the input 1, on which their outputs are 11, 22 and so on. None for a new head."""
    numbers = np.arange(1.0, len(theirs.labels) + 1)
    weights = dict(zip(NAMES, [10 * numbers[:, None], numbers], strict=True))
    start = SimpleNamespace(name="start", task=None, weights=weights)
    head = fitting_head(start, theirs, ours, NAMES, scale)
    return (head[NAMES[0]][:, 0] + head[NAMES[1]]).tolist() if head else None


@pytest.mark.parametrize(
    ("task", "labels", "expected"),
    [
        ("classification", ["dry", "SNOW", "wet"], [33, 22, 11]),
        ("classification", ["dry", "wet"], [33, 11]),
        ("classification", ["0", "1", "2"], [11, 22, 33]),
        ("classification", ["0", "1"], None),
        ("classification", ["dry", "fog", "wet"], None),
        ("multi_label", ["wet", "snow", "dry"], None),
    ],
)
def test_labels_match_by_name_or_the_head_is_said_to_be_replaced(task, labels, expected, caplog):
    theirs = TaskSpec("classification", ["wet", "snow", "dry"])
    assert outputs(theirs, TaskSpec(task, labels)) == expected
    assert ("is replaced" in caplog.text) == (expected is None)


def test_a_reranker_keeps_its_score_in_standard_units_and_as_the_odds_of_two_classes():
    reranker = TaskSpec("regression", ["LABEL_0"])
    assert outputs(reranker, TaskSpec("regression", ["score"]), (3.0, 2.0)) == [(11 - 3) / 2]
    assert outputs(reranker, TaskSpec("classification", ["0", "1"])) == [-5.5, 5.5]
