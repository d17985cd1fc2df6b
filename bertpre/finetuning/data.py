"""Reads a fine-tuning run's files, keeps copies of them, and holds rows out. No TensorFlow."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre import migrate, storage
from bertpre.config import FinetuneConfig
from bertpre.config.urls import is_url
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.pretrained import PretrainedModel
from bertpre.read.files import shards_of
from bertpre.read.remote import SHARDS, local_path
from bertpre.read.tables import Table
from bertpre.run.checkpoints import FinetuningManifest
from bertpre.run.metrics import counted
from bertpre.tasks import guess_task, halves, make_task, split, task_class
from bertpre.tasks.base import FEW_ROWS, Labelled, Task
from bertpre.tasks.probe import MOST_CROSS_VALIDATED, in_random_order

log = logging.getLogger(__name__)


_FEWEST_TO_HALVE = 200  # held-out rows
_MOST_CHARACTERS = 20_000_000  # of a table that is cross-validated


class Roles(NamedTuple):
    """What the held-out rows are used for. The first three are indexes of them."""

    scored: np.ndarray  # those that are not trained on; or all, if all are
    choosing: np.ndarray  # those that make every choice
    judging: np.ndarray  # the others, if there are enough, which give the verdict
    groups: np.ndarray  # [judging] equal for related rows
    are_trained_on: bool

    @property
    def can_fit(self) -> bool:
        """Whether a temperature, or the choice to self-train, can rest on them."""
        return len(self.choosing) >= FEW_ROWS and not self.are_trained_on


class TaskData(NamedTuple):
    task: Task
    encoding: Encoding
    train: Labelled
    heldout: Labelled
    roles: Roles
    may_self_train: bool
    first_stage: Labelled  # `train`, unless the run `has_early_split`
    has_early_split: bool
    hashes: dict[str, str]  # of each file, by its flag
    # `train` in the probe's order and then `heldout`, if they are one table, and a small one.
    whole: Labelled | None = None

    def sampled(self, count: int) -> "TaskData":
        """With so many of the choosing rows as all that is held out."""
        rows = np.sort(np.random.default_rng(0).permutation(self.roles.choosing)[:count])
        every, none = np.arange(len(rows)), np.arange(0)
        roles = Roles(every, every, none, none, self.roles.are_trained_on)
        return self._replace(heldout=self.heldout.take(rows), roles=roles)


def give_roles(task: Task, train: Labelled, heldout: Labelled, all_choose: bool = False) -> Roles:
    copied = heldout.are_in(train)
    scored = np.flatnonzero(~copied | copied.all())
    judges, groups = np.zeros(len(scored), bool), scored
    if not all_choose and len(scored) >= _FEWEST_TO_HALVE and not copied.all():
        half, groups = halves(task, heldout.take(scored))
        judges = half if (~half).sum() >= FEW_ROWS else judges
    choosing = np.arange(len(heldout)) if all_choose else scored[~judges]
    return Roles(scored, choosing, scored[judges], groups[judges], bool(copied.all()))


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
    is_early = isinstance(plan.trained, FinetuningManifest) and plan.trained.has_early_split
    train, heldout = split(task, table, rows, paths.get("eval_file"), asked.label_column, is_early)
    roles = give_roles(task, train, heldout, all_choose=is_early)  # as they have so far
    _announce(task, train, heldout, roles)

    tokenizer = start.tokenizer.for_fine_tuning(task.spec.opens_with_space)
    task.fit(train, heldout, encoding := Encoding(tokenizer, asked.max_seq_length))
    if asked.self_training and not task.can_self_train:
        raise UserError(
            f"--self_training and --teacher are for labels of whole texts, not {task.spec.task}."
        )
    can_tell = task.can_self_train and roles.can_fit
    may_self_train = can_tell if asked.self_training is None else asked.self_training
    first = migrate.first_stage(task, train, heldout, asked, train is rows) if is_early else train
    if keeps_copies:
        _keep_copies(plan.run.tables, paths, hashes)
    is_small = len(rows) <= MOST_CROSS_VALIDATED and task.characters(rows) <= _MOST_CHARACTERS
    is_small &= task.can_self_train and train is not rows and not len(roles.judging)
    return TaskData(
        task, encoding, train, heldout, roles, may_self_train, first, is_early, hashes,
        in_random_order(task, train).followed_by(heldout) if is_small else None,
    )  # fmt: skip


def _announce(task: Task, train: Labelled, heldout: Labelled, roles: Roles) -> None:
    spec = task.spec
    what = f" of {', '.join(spec.label_columns)}" if spec.label_columns else ""
    what += f" ({len(spec.labels)} labels)" if len(spec.labels) > 1 else ""
    what += f", from {' and '.join(spec.text_columns)}" if spec.text_columns else ""
    scored = len(roles.scored)
    counts = counted(len(train), "row"), f"{0 if roles.are_trained_on else scored:,}"
    log.info("Task: %s%s. %s to train on, %s held out.", spec.task, what, *counts)
    if roles.are_trained_on:
        log.warning(
            "Every row of --eval_file is in the training file too, so there are only training "
            "scores. Name another --eval_file, or none."
        )
    elif scored < len(heldout):
        first = heldout.places[np.setdiff1d(np.arange(len(heldout)), roles.scored)[0]]
        log.warning(
            "Left out of the scores: %s of --eval_file that the training file has too, the first "
            "at %s.", counted(len(heldout) - scored, "row"), first,
        )  # fmt: skip
    if len(roles.judging):
        counts = f"{len(roles.choosing):,}", f"{len(roles.judging):,}"
        log.info("Of those held out, %s choose the model, and %s give the verdict.", *counts)
    elif scored < FEW_ROWS and not roles.are_trained_on:
        log.warning("With %s held out, the scores are rough.", counted(scored, "row"))


def _paths(plan: Plan[FinetuneConfig]) -> dict[str, Path]:
    """By flag. The run's own copy stands in for a file that has moved or gone, and for a URL."""
    asked = plan.asked.finetuning
    named = {"train_file": asked.train_file, "eval_file": asked.eval_file}
    paths = {flag: Path(name).expanduser() for flag, name in named.items() if name}
    for flag, path in paths.items():
        copy = plan.run.table_copy(flag)
        if is_url(name := str(named[flag])):
            is_same = plan.trained and plan.trained.settings[flag] == name
            paths[flag] = copy if copy and is_same else local_path(name)
        elif copy and plan.resumes and not (path.exists() or shards_of(path, flag)):
            log.info("%s is gone, so the run's own copy is read: %s", path, copy)
            paths[flag] = copy
        elif plan.run.path.resolve().is_relative_to(path.resolve()):
            raise UserError(f"--output_dir={plan.run} is inside --{flag}. Choose another folder.")
    return paths


def _hash(path: Path) -> str:
    if path.is_file():
        return storage.sha256_of(path)
    shards = {name: storage.sha256_of(x) for name, x in shards_of(path).items()}
    return hashlib.sha256(json.dumps(shards or storage.hash_files(path)).encode()).hexdigest()


def _keep_copies(tables: Path, paths: dict[str, Path], hashes: dict[str, str]) -> None:
    for flag, path in paths.items():
        if not any(_hash(x) == hashes[flag] for x in (tables / flag).glob("*")):
            with storage.new_folder(tables / flag) as folder:
                shards = {f"table{SHARDS}/{name}": x for name, x in shards_of(path).items()}
                for name, own in (shards or {path.name: path}).items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (shutil.copyfile if own.is_file() else shutil.copytree)(own, folder / name)
