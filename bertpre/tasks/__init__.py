"""Labelled tasks: which one a file or a model is for, and which rows are held out.

`config.TASKS` is their table. None of them needs TensorFlow to predict.
"""

import copy
import dataclasses
import importlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from bertpre.config import TASKS, FinetuneConfig, TaskConfig
from bertpre.errors import UserError
from bertpre.pretrained import PretrainedModel
from bertpre.progress import without_notices
from bertpre.read.tables import Table
from bertpre.run import Run
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks.base import Labelled, Task

_HELDOUT_FRACTION, _MOST_HELDOUT_ROWS = 0.1, 5000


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
                return kind(TaskSpec(name, labels, text_columns=list(kind.input_columns)))
    if model.sentence_options.get("pooling", "other") == "other":
        return None
    return make_task(TaskSpec("embedding", [], options=model.sentence_options))


def hold_out(task: Task, data: Labelled, most: int = _MOST_HELDOUT_ROWS) -> np.ndarray:
    """[examples] True for those held out, whatever the seed. A group stays on one side."""
    first_copy: dict[Any, int] = {}
    groups = np.array([first_copy.setdefault(key, i) for i, key in enumerate(task.groups(data))])
    order = np.random.default_rng(0).permutation(np.unique(groups))
    order = order[~np.isin(order, groups[task.never_held_out(data.targets)])]
    return np.isin(groups, order[: min(most, math.ceil(_HELDOUT_FRACTION * len(first_copy)))])


def split(
    task: Task, table: Table, rows: Labelled, eval_path: Path | None, label_column: str | None
) -> tuple[Labelled, Labelled]:
    """Those to train on and those held out. `rows` are all of the training `table`'s."""
    if path := eval_path or (table.path if task.has_own_test_set(table) else None):
        named = task.column_settings()
        reading = dataclasses.replace(
            table.config, text_column=named.get("text_column", table.config.text_column)
        )
        other = Table.open(path, reading, "eval_file")
        return rows, task.read(other, named.get("label_column", label_column or ""))
    held = hold_out(task, rows)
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
