"""Makes probabilities mean what they say, and weighs the members of an ensemble."""

from collections.abc import Sequence

import numpy as np

_BINS = 15
_FEWEST_POSITIVES = 10


def best_weights(members: Sequence[np.ndarray], targets: np.ndarray, link: str) -> np.ndarray:
    """[members] none negative, whose weighted sum of logits has the least loss.

    `targets` are [examples, labels]. `link` is "softmax", "sigmoid" or "identity".
    """
    from scipy import optimize, special

    stacked = np.stack(members, axis=-1, dtype=float)  # [examples, labels, members]
    if link != "identity":  # as Platt (1999) does, so that no mistakes do not mean certainty
        uniform = 0.5 if link == "sigmoid" else 1 / targets.shape[1]
        targets = targets + (uniform - targets) * 2 / (len(targets) + 2)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = stacked @ weights
        if link == "softmax":
            normalizer, means = special.logsumexp(logits, axis=1), special.softmax(logits, axis=1)
        elif link == "sigmoid":
            normalizer, means = np.logaddexp(0, logits), special.expit(logits)
        else:
            normalizer, means = logits**2 / 2, logits
        loss = normalizer.sum() - (targets * logits).sum()
        return loss, np.tensordot(means - targets, stacked, 2)

    start, bounds = np.full(len(members), 1 / len(members)), [(0, 20)] * len(members)
    return optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds).x


def calibration_error(confidences: np.ndarray, are_right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, in bins of confidence (Guo et al. 2017)."""
    bins = np.minimum((confidences.ravel() * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, (confidences - are_right).ravel())).sum() / bins.size)


def best_thresholds(probabilities: np.ndarray, targets: np.ndarray) -> list[float]:
    """For each label, the one with the best F1. A label with few examples keeps 0.5."""
    thresholds = []
    for found, true in zip(probabilities.T, targets.T > 0, strict=True):
        order = np.argsort(-found, kind="stable")
        f1 = 2 * true[order].cumsum() / (np.arange(1, len(true) + 1) + true.sum())
        best = np.append(found[order], 0)[f1.argmax() :][:2].mean()
        thresholds.append(float(best.clip(0.01, 0.99)) if true.sum() >= _FEWEST_POSITIVES else 0.5)
    return thresholds
