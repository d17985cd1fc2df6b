"""The probe: a linear model on a frozen encoder's states, chosen by cross-validation."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from bertpre.config import ReadingConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.models.architecture import CLASSIFIER, Weights
from bertpre.progress import without_notices
from bertpre.read.tables import Table
from bertpre.run.metrics import counted
from bertpre.runner import Runner, in_time
from bertpre.tasks import folds_of, guess_task, make_task, task_class
from bertpre.tasks.base import FEW_ROWS, Embedded, Labelled, Task
from bertpre.tasks.whole_text import WholeTextTask, best_weights, normalizer_and_means

PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)  # for features whose variances add up to 1
MOST_CROSS_VALIDATED = 2000  # examples
_MOST_TOKENS = 10_000  # of those, where each token is a row
_MATRIX, _BIAS = f"{CLASSIFIER}.weight", f"{CLASSIFIER}.bias"
_HANDICAP = {"mean": 1.02}  # of its loss, since it takes a whole last layer to train, and to export
# With fewer rows for each class, least squares does better than logistic regression. This factor
# gives its outputs the size of logits, and its penalty a like effect.
_FEW_FOR_A_CLASS, _AS_LOGITS = 50, 10
_MOST_SWAY = 0.07  # of a layer to train from: its rows' norm * their width * the learning rate
_MOST_ITERATIONS, _TOLERANCE = 60, 1e-4


class Choice(NamedTuple):
    pooling: str
    weighting: int  # among `Task.probe_weights`
    penalty: float
    scale: float = 1.0  # of the logits, which makes up for the penalty
    is_squared: bool = False  # the loss is that of least squares, though the labels are classes


class CrossValidated(NamedTuple):
    choice: Choice
    logits: np.ndarray  # [rows, labels] each from a model and a choice that its fold had no part in
    loss: float
    folds: np.ndarray  # [examples] of those that took part, which are the first


def in_random_order(task: Task, data: Labelled) -> Labelled:
    """Any first rows are a sample, and each label has an example among the very first."""
    order = np.random.default_rng(0).permutation(len(data))
    is_later = ~np.isin(order, task.never_held_out(data.targets))
    return data.take(order[np.argsort(is_later, kind="stable")])


def embed(
    task: Task, runner: Runner, data: Labelled, deadline: float = math.inf, spared: int = 0
) -> Embedded:
    """The first rows alone, if the time runs out. It leaves time for `spared` more."""

    def embedded(rows: range) -> Embedded:
        with without_notices():  # training has given them
            return task.embedded(runner, data.take(np.array(rows)))

    return Embedded.joined(in_time(embedded, len(data), deadline, "Embedding", spared))


class _Solver:
    """Penalized least squares or logistic regression, by L-BFGS.

    It works along the features' principal axes, where scaling each axis makes for few steps.
    """

    def __init__(
        self, features: np.ndarray, targets: np.ndarray, link: str, is_squared: bool
    ) -> None:
        self._factor, self._link = (_AS_LOGITS, "identity") if is_squared else (1, link)
        self._targets, self._mean = self._factor * targets, features.mean(axis=0)
        centred = features - self._mean
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        total = max(variances.sum(), 1e-12)
        self._axes, self._variances = axes / total**0.5, np.append(variances.clip(0) / total, 1)
        self.x = np.pad(centred @ self._axes, [(0, 0), (0, 1)], constant_values=1)
        self.zeros = np.zeros((self.x.shape[1], targets.shape[1]), np.float32)

    def solve(
        self,
        rows: np.ndarray,
        weights: np.ndarray,
        penalty: float,
        start: np.ndarray,
        offsets: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """[features + 1, labels] for `x`. The `offsets` are added to the logits."""
        from scipy import optimize

        x, targets, weights = self.x[rows], self._targets[rows], weights[rows].astype(np.float32)
        penalties = np.append(np.full(x.shape[1] - 1, self._factor * penalty), 0.01)[:, None]
        curvature = 1 if self._link == "identity" else 0.5 / targets.shape[1]
        units = (curvature * len(x) * self._variances[:, None] + penalties) ** -0.5

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution = flat.reshape(start.shape) * units
            logits = x @ solution.astype(np.float32) + offsets
            losses, means = _losses(logits, targets, self._link)
            loss = (weights * losses).sum(dtype=float) + (penalties * solution**2).sum() / 2
            gradient = x.T @ (weights * (means - targets)) + penalties * solution
            return loss, (gradient * units).ravel()

        options = {"maxiter": _MOST_ITERATIONS, "ftol": _TOLERANCE, "maxcor": 5}
        found = optimize.minimize(
            loss_and_gradient, (start / units).ravel(), method="L-BFGS-B", jac=True, options=options
        )
        return (found.x.reshape(start.shape) * units).astype(np.float32)

    def as_head(self, solution: np.ndarray) -> Weights:
        matrix = np.ascontiguousarray((self._axes @ solution[:-1]).T, np.float32)
        bias = (solution[-1] - matrix @ self._mean).astype(np.float32)
        return {_MATRIX: matrix, _BIAS: bias}


def _losses(logits: np.ndarray, targets: np.ndarray, link: str) -> tuple[np.ndarray, np.ndarray]:
    """[rows, labels], or [rows, 1] for a softmax; and the predicted means."""
    if link == "identity":
        return (logits - targets) ** 2 / 2, logits
    normalizer, means = normalizer_and_means(logits, link)
    own = targets * logits
    return normalizer - (own.sum(axis=1, keepdims=True) if link == "softmax" else own), means


def cross_validate(
    task: Task, data: Labelled, embedded: Embedded, pooling: str | None = None
) -> CrossValidated:
    """`embedded` has the first rows of `data`. A `pooling` leaves no other to choose."""
    count = min(embedded.examples, MOST_CROSS_VALIDATED)
    if len(embedded.owners) > _MOST_TOKENS:
        count = min(count, embedded.owners[_MOST_TOKENS] + 1)
    (features, targets, owners, _), link = embedded.first(count), task.link
    folds = folds_of(task, data.take(np.arange(count)))
    are_held = [folds[owners] == fold for fold in np.unique(folds)]
    is_squared = link == "softmax" and len(embedded.owners) < _FEW_FOR_A_CLASS * targets.shape[1]
    tried: dict[Choice, tuple[np.ndarray, np.ndarray]] = {}  # each row's logits and loss
    for name, x in features.items():
        solver = _Solver(x, targets, link, is_squared)
        for weighting, weights in enumerate(task.probe_weights(targets)):
            solutions, least = [solver.zeros] * len(are_held), math.inf
            for penalty in PENALTIES:
                logits = np.zeros_like(targets)
                for fold, held in enumerate(are_held):
                    solutions[fold] = solver.solve(~held, weights, penalty, solutions[fold])
                    logits[held] = solver.x[held] @ solutions[fold]
                scale = float(np.clip(best_weights([logits], targets, link)[0], 0.1, 10))
                losses = _losses(scale * logits, targets, link)[0].sum(axis=1)
                tried[Choice(name, weighting, penalty, scale, is_squared)] = scale * logits, losses
                if losses.sum() > least:
                    break
                least = losses.sum()

    def best(rows: Any, among: Iterable[Choice]) -> Choice:
        return min(among, key=lambda x: tried[x][1][rows].sum() * _HANDICAP.get(x.pooling, 1))

    logits, losses = np.zeros_like(targets), np.zeros(len(targets))
    for held in are_held:
        logits[held], losses[held] = (x[held] for x in tried[best(~held, tried)])
    choice = best(slice(None), (x for x in tried if pooling in (None, x.pooling)))
    return CrossValidated(choice, logits, float(losses.mean()), folds)


def fit(task: Task, embedded: Embedded, choice: Choice, trained: Weights | None = None) -> Weights:
    """The last layer. With a `trained` one, it is the change to that which is penalized."""
    features, targets = embedded.features[choice.pooling], embedded.targets
    solver, offsets = _Solver(features, targets, task.link, choice.is_squared and not trained), 0.0
    if trained:
        offsets = features @ trained[_MATRIX].T + trained[_BIAS]
    weights = task.probe_weights(targets)[choice.weighting]
    every_row = np.ones(len(targets), bool)
    solution = solver.solve(every_row, weights, choice.penalty, solver.zeros, offsets)
    head = solver.as_head(solution if trained else choice.scale * solution)
    return {name: x + trained[name] for name, x in head.items()} if trained else head


def to_train_from(weights: Weights, learning_rate: float) -> Weights:
    """With the probe's logits scaled down, if a step of the encoder would throw them far off.

    Where the states differ little between texts, the probe has large weights.
    """
    matrix = weights[_MATRIX]
    sway = float(np.linalg.norm(matrix, axis=1).mean()) * matrix.shape[1] * learning_rate
    return weights | {x: weights[x] / max(1.0, sway / _MOST_SWAY) for x in (_MATRIX, _BIAS)}


class ProbeFile(NamedTuple):
    """The table of --probe_file."""

    task: WholeTextTask
    rows: Labelled  # in random order

    @classmethod
    def read(cls, name: str) -> Self:
        try:
            table = Table.open(name, ReadingConfig(), "probe_file")
            kind = task_class(guessed := guess_task(table))
            if not issubclass(kind, WholeTextTask):
                raise UserError(f"{table.name} is for {guessed}.")
            spec, rows = kind.from_table(table, guessed, TaskConfig(), None)
            if len(rows) < FEW_ROWS or len(spec.labels) > len(rows) / 2:
                counts = counted(len(rows), "row"), counted(len(spec.labels), "label")
                raise UserError(f"{table.name} has {' and '.join(counts)}.")
        except UserError as error:
            raise UserError(
                f"--probe_file: {error} It takes a table of {FEW_ROWS} rows or more, with the "
                "columns `text` and `label`, and labels that repeat or are numbers."
            ) from None
        task = make_task(spec)
        assert isinstance(task, WholeTextTask)
        return cls(task, in_random_order(task, rows))
