"""Labelled tasks: which one a file or a model is for, and which rows are held out.

`config.TASKS` is their table. None of them needs TensorFlow to predict.
"""

import copy
import dataclasses
import importlib
import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertpre import migrate
from bertpre.config import TASKS, FinetuneConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.pretrained import PretrainedModel
from bertpre.progress import without_notices
from bertpre.read.tables import Table
from bertpre.read.text import split_words, text_key
from bertpre.run import Run
from bertpre.run.checkpoints import FinetuningManifest, TaskSpec
from bertpre.tasks.base import Labelled, Task

log = logging.getLogger(__name__)


_HELDOUT_FRACTION, _MOST_HELDOUT_ROWS = 0.1, 5000
_FOLDS = 5
_SHINGLE = 3  # words in a row, by which texts are compared
_MOST_HOLDERS, _TEXTS_AT_ONCE = 16, 4096


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"This bertpre does not know the task {name!r}. Upgrade bertpre.")
    module, _, kind = TASKS[name].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)


def make_task(spec: TaskSpec, asked: TaskConfig | None = None) -> Task:
    asked = asked or TaskConfig()
    return task_class(spec.task)(copy.deepcopy(spec), asked.loss, asked.class_weights)


def guess_task(table: Table, label_column: str = "") -> str:
    return next(name for name in TASKS if task_class(name).claims(table, label_column))


def task_of(model: PretrainedModel) -> Task | None:
    """What a fine-tuned model predicts, whether bertpre trained it or another library."""
    if model.task:
        return make_task(model.task)
    stated = model.config_json
    classes = set(stated.get("architectures") or [])
    for name, kind in ((name, task_class(name)) for name in TASKS):
        if kind.has_new_head and model.architecture.transformers_class(kind.class_kind) in classes:
            names = stated.get("id2label") or {}
            count = len(names) or len(model.weights.get("classifier.bias", ()))
            usual = "regression" if count == 1 else "single_label_classification"
            if kind.problem_type in (None, stated.get("problem_type") or usual):
                labels = [names.get(str(i), f"LABEL_{i}") for i in range(count)]
                columns, options = list(kind.input_columns), model.head_options(count)
                return kind(TaskSpec(name, labels, text_columns=columns, options=options))
    if model.sentence_options.get("pooling", "other") == "other":
        return None
    return make_task(TaskSpec("embedding", [], options=model.sentence_options))


def _firsts(keys: Iterable[Any]) -> np.ndarray:
    """[keys] where each first occurs."""
    first: dict[Any, int] = {}
    return np.array([first.setdefault(key, i) for i, key in enumerate(keys)], int)


def _shingles(text: str) -> list[np.ndarray]:
    """The hashes of its words, of its pairs of words, and so on, as far as it has any."""
    found = [np.array([zlib.crc32(text[a:b].encode()) for a, b in split_words(text)], np.int64)]
    for size in range(1, min(_SHINGLE, len(found[0]))):
        found.append(found[-1][:-1] * 0x5851F42D4C957F2D + found[0][size:])
    return found


def _repeats(texts: Sequence[str], most: float) -> np.ndarray:
    """[links, 2] a text, and one that has half of its shingles, or all of a short one's.

    A shingle that over `most` texts have is boilerplate, and does not count. Any other is looked
    for only in the longest texts that have it, which keeps the work linear.
    """
    from scipy import sparse

    order = np.argsort([-len(text) for text in texts], kind="stable")
    own, held, short = [], [], set[int]()
    for index in order[::-1]:  # so a text of one word is known before those that may hold it
        *smaller, largest = _shingles(texts[index])
        short.update(largest.tolist() if len(smaller) + 1 < _SHINGLE else ())
        own.append(np.unique(largest))
        inner = short.intersection(x for size in smaller for x in size.tolist()) if short else ()
        held.append(np.append(own[-1], list(inner)) if inner else own[-1])
    hashes, counts = np.unique(np.concatenate(held), return_counts=True)

    def matrix(rows: list[np.ndarray]) -> Any:
        """[texts, shingles] with the longest text first."""
        columns = hashes.searchsorted(np.concatenate(rows[::-1]))
        ends = np.cumsum([0, *map(len, rows[::-1])])
        counted = (counts[columns] <= most).astype(np.int32)
        return sparse.csr_array((counted, columns, ends), (len(rows), len(hashes)))

    ours, holders = matrix(own), matrix(held).T.tocsr()
    holders.data[np.arange(holders.nnz) - holders.indptr[:-1].repeat(counts) >= _MOST_HOLDERS] = 0
    holders.eliminate_zeros()
    sizes, links = ours.sum(axis=1), []
    needed = np.maximum(sizes / 2, sizes.clip(1, _SHINGLE))
    rare = ours @ (counts <= _MOST_HOLDERS)  # [texts] how many are looked for in every holder
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        shared = (ours[start : start + _TEXTS_AT_ONCE] @ holders).tocoo()
        rows = shared.row + start
        found = np.c_[rows, shared.col, -shared.data]
        is_link = shared.data >= needed[rows]
        unsure = ~is_link & (shared.data >= rare[rows])  # its other shingles may have been missed
        is_link[unsure] = [texts[a] in texts[b] for a, b in order[found[unsure, :2]].tolist()]
        found = found[is_link & (rows != shared.col)]
        links.append(found[np.lexsort(found.T[[1, 2, 0]]), :2])  # each text's closest comes first
    return order[np.concatenate(links)]


def _joined(count: int, *links: np.ndarray) -> np.ndarray:
    """[count] the first of the rows that each is linked with, directly or not."""
    from scipy import sparse

    pairs = np.concatenate(links)
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return _firsts(sparse.csgraph.connected_components(graph, directed=False)[1].tolist())


def _groupings(task: Task, data: Labelled, most: float) -> list[np.ndarray]:
    """Ways to group the rows, the strictest first. Each is [rows], with -1 for a row in no group.

    Rows are related if one contains or nearly repeats the other, or if they share a text. Common
    phrases can chain those into a group of over `most` rows, which then keeps only each row's
    closest link. In the first grouping, a row that is related to another group's is in none.
    """
    from scipy import sparse

    count, rows = len(data), np.arange(len(data))
    keys = [list(map(text_key, column)) for column in data.texts[:2]]  # further ones are negatives
    whole = list(map(" ".join, zip(*keys, strict=True)))
    copies = _firsts(text.replace(" ", "") for text in whole)
    same = np.r_[np.c_[rows, copies], np.c_[rows, _firsts(task.groups(data))]]
    distinct = np.unique(copies)
    repeats = distinct[_repeats([whole[i] for i in distinct], most)]
    firsts = _firsts(text.replace(" ", "") for column in keys for text in column)
    shares = np.c_[np.tile(rows, len(keys)), firsts % count]  # [columns * rows, 2]
    is_rare = np.bincount(firsts)[firsts] <= most  # any other is a category, such as a prompt
    lengths = np.array([list(map(len, column)) for column in keys])
    is_longest = (lengths == lengths.max(axis=0)).ravel()
    closest = repeats[np.unique(repeats[:, 0], return_index=True)[1]], shares[is_rare & is_longest]
    groups = exact = _joined(count, same)
    for links in (closest[1:], closest, (repeats, shares[is_rare])):
        larger = _joined(count, same, *links)
        groups = np.where(np.bincount(larger)[larger] <= most, larger, groups)
    # Such a row must be trained on, and so must any that it would give away in turn.
    both_ways = np.r_[same, shares[is_rare]]
    ours, theirs = np.r_[repeats, both_ways, both_ways[:, ::-1]].T
    graph = sparse.csr_array((np.ones(len(ours)), (theirs, ours)), (count, count))
    bridges = np.unique(ours[groups[ours] != groups[theirs]])
    is_free = np.isinf(sparse.csgraph.dijkstra(graph, indices=bridges, min_only=True))
    return [np.where(is_free, groups, -1), groups, exact]


def _some_groups(groups: np.ndarray, allowed: np.ndarray, wanted: int) -> np.ndarray:
    """[rows] True for those of random groups that have about `wanted` rows together."""
    names, sizes = np.unique(groups[allowed], return_counts=True)
    order = np.random.default_rng(0).permutation(len(names))
    return np.isin(groups, names[order[sizes[order].cumsum() - sizes[order] < wanted]])


def hold_out(task: Task, data: Labelled) -> np.ndarray:
    """[rows] True for those held out, whatever the seed. Related rows stay on one side."""
    wanted = min(_MOST_HELDOUT_ROWS, math.ceil(_HELDOUT_FRACTION * len(data)))
    needed = task.never_held_out(data.targets)
    strict, *looser = _groupings(task, data, max(len(data) / 20, min(10, len(data) / 4)))
    for groups in (strict, *looser):
        held = _some_groups(groups, ~np.isin(groups, [-1, *groups[needed]]), wanted)
        if 2 * held.sum() >= wanted:
            break
    if related := np.isin(strict[held], [-1, *strict[~held]]).sum():
        log.warning(
            "Too few rows stand apart from the rest: up to %s of the %s held out share text with "
            "a training row, which raises the scores. Name an --eval_file of unrelated rows.",
            f"{related:,}", f"{held.sum():,}",
        )  # fmt: skip
    return held


def halves(task: Task, data: Labelled) -> tuple[np.ndarray, np.ndarray]:
    """[rows] True for about half, in whole groups; and [rows] each one's group."""
    groups = _groupings(task, data, len(data) / 4)[1]
    return _some_groups(groups, groups >= 0, len(data) // 2), groups


def folds_of(task: Task, data: Labelled) -> np.ndarray:
    """[rows] for cross-validation. Related rows share a fold, and each label is spread evenly."""
    groups = _groupings(task, data, len(data) / (2 * _FOLDS))[1]
    order = np.random.default_rng(0).permutation(np.unique(groups))  # each group's first row
    if data.targets.dtype != object:
        order = order[np.argsort(data.targets[order, 0], kind="stable")]
    folds = np.zeros(len(data), int)
    folds[order] = np.arange(len(order)) % _FOLDS
    return folds[groups]


def split(
    task: Task,
    table: Table,
    rows: Labelled,
    eval_path: Path | None,
    label_column: str | None,
    has_early_split: bool = False,
) -> tuple[Labelled, Labelled]:
    """Those to train on and those held out. `rows` are all of the training `table`'s."""
    if path := eval_path or (table.path if task.has_own_test_set(table) else None):
        named = task.column_settings()
        reading = dataclasses.replace(
            table.config, text_column=named.get("text_column", table.config.text_column)
        )
        other = Table.open(path, reading, "eval_file")
        return rows, task.read(other, named.get("label_column", label_column or ""))
    held = migrate.held_out(task, rows) if has_early_split else hold_out(task, rows)
    if held.all() or not held.any():
        raise UserError(
            "--train_file has too few different texts to hold any out. Name an --eval_file."
        )
    return rows.take(np.flatnonzero(~held)), rows.take(np.flatnonzero(held))


def training_file(run: Run, task: Task) -> tuple[Table, Labelled, FinetuneConfig]:
    """A trained run's, read again as it was then, and the run's settings."""
    manifest = run.manifest
    assert manifest
    config = FinetuneConfig(**manifest.settings)
    path = run.table_copy("train_file") or config.finetuning.train_file or ""
    with without_notices():
        table = Table.open(path, config.reading, "train_file")
        return table, task.read(table, config.finetuning.label_column or ""), config


def split_of(run: Run, task: Task) -> tuple[Labelled, Labelled]:
    """The rows that a run was trained on, and those that it held out, perhaps until its end."""
    (table, rows, config), manifest = training_file(run, task), run.manifest
    assert isinstance(manifest, FinetuningManifest)
    asked = config.finetuning
    path = run.table_copy("eval_file") or (Path(asked.eval_file) if asked.eval_file else None)
    with without_notices():
        train, held = split(task, table, rows, path, asked.label_column, manifest.has_early_split)
    return rows if run.outcome and run.outcome.head_sha256 else train, held
