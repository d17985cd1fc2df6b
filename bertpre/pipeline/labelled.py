"""Reads a fine-tuning run's files, keeps copies of them, and holds rows out. No TensorFlow."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre import storage
from bertpre.config.resolved import Finetuning
from bertpre.dataset.labelled import Labelled, choose_heldout
from bertpre.dataset.search import find_judgements
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import FinetuningManifest
from bertpre.tasks import Task, read_training_file
from bertpre.tasks.table import TableTask

log = logging.getLogger(__name__)

FEW_ROWS = 30
_HELDOUT_FRACTION, _MOST_HELDOUT_ROWS, _MOST_VALIDATION_ROWS = 0.1, 5000, 500


class TaskData(NamedTuple):
    task: Task
    encoding: Encoding
    train: Labelled
    heldout: Labelled
    first_rows: np.ndarray  # those of `train` that the first model is trained on
    validation: Labelled  # rows of the training file that it is not, for weighing the ensemble
    class_weights: np.ndarray
    hashes: dict[str, str]  # of each file, by its flag
    is_weighted: bool

    @property
    def headline(self) -> str:
        return self.task.headline(self.is_weighted)


def read_data(plan: Plan[Finetuning], start: PretrainedModel, keeps_copies: bool) -> TaskData:
    config, asked, paths = plan.config, plan.config.task, _paths(plan)
    task, train = read_training_file(paths["train_file"], config.reading, asked, start)
    eval_path = paths.get("eval_file")
    if not eval_path and find_judgements(paths["train_file"], ("test", "dev")):
        eval_path = paths["train_file"]
    if eval_path:
        heldout = task.read(eval_path, config.reading, "eval_file")
    else:
        held = _held_out(task, train, _MOST_HELDOUT_ROWS)
        if held.all() or not held.any():
            raise UserError(
                "--train_file has too few different texts to hold any out. Name an --eval_file."
            )
        train, heldout = train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))
    hashes = {flag: _hash(path) for flag, path in paths.items()}
    if isinstance(before := plan.run.manifest, FinetuningManifest) and before.tables != hashes:
        raise UserError(
            f"--train_file or --eval_file has changed since {plan.run} was trained on it. "
            "Undo that, or use a new --output_dir."
        )
    _announce(task, train, heldout)
    encoding = Encoding(start.tokenizer, asked.max_seq_length)
    task.fit(train, heldout, encoding)
    weights = task.class_weights(asked.class_weights, train.targets)
    first_rows, validation = np.arange(len(train)), heldout
    if eval_path and may_self_train(config, task, heldout) and asked.baseline and not asked.teacher:
        held = _held_out(task, train, _MOST_VALIDATION_ROWS)
        if held.any() and not held.all():
            first_rows, validation = np.flatnonzero(~held), train.take(np.flatnonzero(held))
            log.info(
                "%d training rows are kept from the first model, to weigh it against TF-IDF.",
                held.sum(),
            )
    if keeps_copies:
        _keep_copies(plan.run.tables, paths, hashes)
    is_weighted = bool(asked.class_weights)
    return TaskData(
        task, encoding, train, heldout, first_rows, validation, weights, hashes, is_weighted
    )


def may_self_train(config: Finetuning, task: Task, heldout: Labelled) -> bool:
    when = config.task.self_training
    if when == "always" and not isinstance(task, TableTask):
        raise UserError(
            f"--self_training and --teacher are for labels of whole texts, not {task.spec.task}."
        )
    can_tell = isinstance(task, TableTask) and len(heldout) >= FEW_ROWS
    return when == "always" or (when == "auto" and can_tell)


def _held_out(task: Task, data: Labelled, most: int) -> np.ndarray:
    kept = task.never_held_out(data.targets)
    return choose_heldout(task.groups(data), kept, _HELDOUT_FRACTION, most)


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


def _paths(plan: Plan[Finetuning]) -> dict[str, Path]:
    """By flag. The run's own copy stands in for a file that has moved or gone."""
    named = {"train_file": plan.config.task.train_file, "eval_file": plan.config.task.eval_file}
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
