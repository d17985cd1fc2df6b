"""Reads a fine-tuning run's files, keeps copies of them, and holds rows out. No TensorFlow."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre import storage
from bertpre.config import FinetuneConfig
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.pretrained import PretrainedModel
from bertpre.read.tables import Table
from bertpre.run.checkpoints import FinetuningManifest
from bertpre.tasks import guess_task, hold_out, make_task, split, task_class
from bertpre.tasks.base import FEW_ROWS, Labelled, Task

log = logging.getLogger(__name__)


_MOST_VALIDATION_ROWS = 500


class TaskData(NamedTuple):
    task: Task
    encoding: Encoding
    train: Labelled
    heldout: Labelled
    may_self_train: bool
    first_rows: np.ndarray  # those of `train` that the first model is trained on
    validation: Labelled  # rows of the training file that it is not, for weighing the ensemble
    hashes: dict[str, str]  # of each file, by its flag


def read_data(plan: Plan[FinetuneConfig], start: PretrainedModel, keeps_copies: bool) -> TaskData:
    config, paths = plan.config, _paths(plan)
    asked, table = config.finetuning, Table.open(paths["train_file"], config.reading, "train_file")
    hashes = {flag: _hash(path) for flag, path in paths.items()}
    if not isinstance(plan.trained, FinetuningManifest):
        name = asked.task or guess_task(table, asked.label_column or "")
        spec, rows = task_class(name).from_table(table, name, asked, start)
        task = make_task(spec, asked)
    elif plan.trained.tables == hashes:  # so nothing is guessed again
        task = make_task(plan.trained.task_head, asked)
        rows = task.read(table, asked.label_column or "")
    else:
        raise UserError(
            f"--train_file or --eval_file has changed since {plan.run} was trained on it. "
            "Undo that, or use a new --output_dir."
        )
    train, heldout = split(task, table, rows, paths.get("eval_file"), asked.label_column)
    _announce(task, train, heldout)

    tokenizer = start.tokenizer.for_fine_tuning(task.spec.opens_with_space)
    task.fit(train, heldout, encoding := Encoding(tokenizer, asked.max_seq_length))
    if asked.self_training and not task.can_self_train:
        raise UserError(
            f"--self_training and --teacher are for labels of whole texts, not {task.spec.task}."
        )
    can_tell = task.can_self_train and len(heldout) >= FEW_ROWS
    may_self_train = can_tell if asked.self_training is None else asked.self_training
    first_rows, validation = np.arange(len(train)), heldout
    if train is rows and may_self_train and asked.baseline and not asked.teacher:
        held = hold_out(task, train, _MOST_VALIDATION_ROWS)
        if held.any() and not held.all():
            first_rows, validation = np.flatnonzero(~held), train.take(np.flatnonzero(held))
            log.info(
                "%d training rows are kept from the first model, to weigh it against TF-IDF.",
                held.sum(),
            )
    if keeps_copies:
        _keep_copies(plan.run.tables, paths, hashes)
    return TaskData(task, encoding, train, heldout, may_self_train, first_rows, validation, hashes)


def _announce(task: Task, train: Labelled, heldout: Labelled) -> None:
    spec = task.spec
    what = f" of {', '.join(spec.label_columns)}" if spec.label_columns else ""
    what += f" ({len(spec.labels)} labels)" if len(spec.labels) > 1 else ""
    what += f", from {' and '.join(spec.text_columns)}" if spec.text_columns else ""
    counts = f"{len(train):,}", f"{len(heldout):,}"
    log.info("Task: %s%s. %s rows to train on, %s held out.", spec.task, what, *counts)
    if len(heldout) < FEW_ROWS:
        log.warning("With %d rows held out, the scores and the verdict are rough.", len(heldout))
    if (copied := np.flatnonzero(heldout.are_in(train))).size:
        log.warning(
            "%s of the %s held-out rows are in the training file too, the first at %s. They "
            "flatter the scores, so results.json also has those without them.",
            f"{len(copied):,}", f"{len(heldout):,}", heldout.places[copied[0]],
        )  # fmt: skip


def _paths(plan: Plan[FinetuneConfig]) -> dict[str, Path]:
    """By flag. The run's own copy stands in for a file that has moved or gone."""
    asked = plan.asked.finetuning
    named = {"train_file": asked.train_file, "eval_file": asked.eval_file}
    paths = {flag: Path(name).expanduser() for flag, name in named.items() if name}
    for flag, path in paths.items():
        copy = plan.run.table_copy(flag)
        if copy and plan.resumes and not path.exists():
            log.info("%s is gone, so the run's own copy is read: %s", path, copy)
            paths[flag] = copy
        elif plan.run.path.resolve().is_relative_to(path.resolve()):
            raise UserError(f"--output_dir={plan.run} is inside --{flag}. Choose another folder.")
    return paths


def _hash(path: Path) -> str:
    if path.is_file():
        return storage.sha256_of(path)
    return hashlib.sha256(json.dumps(storage.hash_files(path)).encode()).hexdigest()


def _keep_copies(tables: Path, paths: dict[str, Path], hashes: dict[str, str]) -> None:
    for flag, path in paths.items():
        if not any(_hash(x) == hashes[flag] for x in (tables / flag).glob("*")):
            with storage.new_folder(tables / flag) as folder:
                (shutil.copyfile if path.is_file() else shutil.copytree)(path, folder / path.name)
