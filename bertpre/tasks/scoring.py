"""Scores with bootstrap intervals, which show how far they could move on other such examples."""

import numpy as np

from bertpre.dataset.labelled import Labelled
from bertpre.tasks.base import Metrics, Task, ratio
from bertpre.tasks.table import TableTask

_RESAMPLES, _AT_ONCE = 1000, 50
_MISTAKES = 20


def _resampled(task: Task, predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Each score [1 + resamples], first on the examples as they are. The draws never change."""
    statistics, count = task.statistics(predictions, targets), len(targets)
    rng, sums = np.random.default_rng(0), [np.ones((1, count)) @ statistics]
    for _ in range(_RESAMPLES // _AT_ONCE):
        times = [
            np.bincount(x, minlength=count) for x in rng.integers(count, size=(_AT_ONCE, count))
        ]
        sums.append(np.array(times, float) @ statistics)
    return task.summarize(np.concatenate(sums), count)


def _interval(values: np.ndarray) -> list[float]:
    return np.quantile(values[1:], [0.025, 0.975]).tolist()


def intervals(task: Task, predictions: np.ndarray, targets: np.ndarray) -> dict[str, list[float]]:
    """Of 95%, for each score."""
    return {k: _interval(v) for k, v in _resampled(task, predictions, targets).items()}


def plain_scores(metrics: Metrics) -> Metrics:
    """Without the tables."""
    return {k: v for k, v in metrics.items() if not isinstance(v, dict | list)}


def evaluation(task: Task, predictions: np.ndarray, data: Labelled) -> Metrics:
    """What results.json and `evaluate` share."""
    found = task.metrics(predictions, data.targets)
    if isinstance(task, TableTask) and task.link != "identity":
        found["calibration_error"] = task.calibration_error(predictions, data.targets)
    return found | {
        "task": task.spec.task,
        "labels": task.labels,
        "eval_rows": len(data),
        "intervals": intervals(task, predictions, data.targets),
        "mistakes": task.mistakes(predictions, data, _MISTAKES),
    }


def overlap(task: Task, predictions: np.ndarray, data: Labelled, train: Labelled) -> Metrics:
    """If some of `data` is in `train` too: how much, and the scores without it."""
    if not (copied := data.are_in(train)).any():
        return {}
    fresh = np.flatnonzero(~copied)
    scores = task.metrics(predictions[fresh], data.targets[fresh]) if len(fresh) else {}
    return {"overlap": {"rows": int(copied.sum()), "without": plain_scores(scores)}}


def compare(
    ours: tuple[Task, np.ndarray], theirs: tuple[Task, np.ndarray], targets: np.ndarray, name: str
) -> Metrics:
    """The other side's scores, and our lead in the score `name`, on the same resamples."""
    lead = _resampled(*ours, targets)[name] - _resampled(*theirs, targets)[name]
    comparison = {"metric": name, "difference": float(lead[0]), "interval": _interval(lead)}
    return plain_scores(theirs[0].metrics(theirs[1], targets)) | comparison


def ranks(values: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata

    return rankdata(values)


def correlation_statistics(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[examples, 5] whose means `correlation` takes."""
    x, y = x - x.mean(), y - y.mean()
    return np.c_[x, y, x * x, y * y, x * y]


def correlation(means: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = means.T
    return ratio(xy - x * y, np.sqrt(np.maximum((xx - x * x) * (yy - y * y), 0)))
