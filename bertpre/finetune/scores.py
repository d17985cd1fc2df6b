"""Held-out figures for each kind of task."""

from typing import Any

import numpy as np

from bertpre.export.saved import TaskHead


def deciding_score(task: str, is_weighted: bool) -> str:
    """The figure that tells which step is best. Whoever weighs classes cares for the rare ones."""
    if task == "regression":
        return "mse"
    return "macro_f1" if is_weighted or task == "multi_label" else "accuracy"


def constant_guess(figures: dict[str, Any], name: str) -> float:
    """The best accuracy or macro-F1 that one answer for all rows has, on the rows of `figures`."""
    counts = np.array([x["support"] for x in figures["per_class"].values()])
    matrix = np.array(figures["confusion_matrix"])
    is_multi_label = matrix.ndim == 3
    shares = counts[counts > 0] / (matrix[0].sum() if is_multi_label else counts.sum())
    if name == "accuracy" or not len(shares):
        return float(shares.max(initial=0))
    f1 = 2 * shares / (1 + shares)  # of a label that is always given
    return float(f1.mean() if is_multi_label else f1.max() / len(f1))


def probabilities(logits: np.ndarray, head: TaskHead) -> np.ndarray:
    if head.task == "multi_label":
        return 0.5 * (1 + np.tanh(logits / 2))
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    return shares / shares.sum(axis=1, keepdims=True)


def decisions(logits: np.ndarray, head: TaskHead) -> np.ndarray:
    """[rows, outputs] True for each label that is predicted."""
    if head.task == "multi_label":
        return logits > 0
    return np.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)


def score(logits: np.ndarray, targets: np.ndarray, head: TaskHead) -> dict[str, Any]:
    if head.task == "regression":
        found, true = logits[:, 0].astype(float), targets[:, 0]
        return {
            "pearson": _correlation(found, true),
            "spearman": _correlation(_ranks(found), _ranks(true)),
            "mse": float(np.mean((found - true) ** 2)),
        }
    found, true = decisions(logits, head), targets > 0
    right, predicted, support = (found & true).sum(axis=0), found.sum(axis=0), true.sum(axis=0)
    f1 = 2 * right / np.maximum(predicted + support, 1)
    seen = predicted + support > 0
    per_class = {
        label: {
            "precision": float(right[i] / max(predicted[i], 1)),
            "recall": float(right[i] / max(support[i], 1)),
            "f1": float(f1[i]),
            "support": int(support[i]),
        }
        for i, label in enumerate(head.labels)
    }
    if head.task == "multi_label":  # for each label, [[true no, false yes], [false no, true yes]]
        cells = [(true == was) & (found == said) for was in (0, 1) for said in (0, 1)]
        confusion = np.stack(cells).sum(axis=1).T.reshape(-1, 2, 2)
    else:  # rows are the truth, and columns the prediction
        confusion = true.T.astype(int) @ found.astype(int)
    return {
        "accuracy": float((found == true).all(axis=1).mean()),
        "macro_f1": float(f1[seen].mean()) if seen.any() else 0.0,
        "per_class": per_class,
        "confusion_matrix": confusion.tolist(),
    }


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, side="right")) / 2


def _correlation(a: np.ndarray, b: np.ndarray) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if a.std() and b.std() else None
