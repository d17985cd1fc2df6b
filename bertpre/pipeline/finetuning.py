"""A fine-tuning run: tables in, the best model and results.json out."""

import dataclasses
import functools
import logging
import math
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertpre import storage
from bertpre.config.resolve import Data
from bertpre.config.resolved import Finetuning
from bertpre.dataset import table
from bertpre.dataset.examples import Texts
from bertpre.errors import UserError
from bertpre.model.heads import TaskModel
from bertpre.model.loading import continued_weights
from bertpre.pipeline import exporting, training
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.folder import Result, Run
from bertpre.run.manifests import FinetuningManifest, TaskSpec
from bertpre.tasks import Task, guess_task, task_class
from bertpre.tasks.finetuning import FinetuningTask, Split
from bertpre.training.devices import Devices
from bertpre.vocab.files import save_vocabulary, vocabulary_hash
from bertpre.vocab.tokenizer import Tokenizer

log = logging.getLogger(__name__)

RESULTS_VERSION = 1
_HELDOUT_FRACTION, _FEW_HELDOUT_ROWS, _MOST_HELDOUT_ROWS = 0.1, 30, 5000


class _Labelled(NamedTuple):
    task: Task
    label_columns: list[str]
    train: Split
    heldout: Split
    class_weights: np.ndarray


def finetune(plan: Plan[Finetuning]) -> Result:
    run, start = plan.run, plan.start
    assert start  # the base model or, for a run that resumes, its own checkpoint
    with training.on_devices(plan) as devices:
        checkpoint = training.checkpoint_to_resume(run, devices)
        paths = _table_paths(plan)
        data = _read(plan.config, paths, start.tokenizer)
        hashes = {flag: storage.sha256_of(path) for flag, path in paths.items()}
        if isinstance(before := run.manifest, FinetuningManifest) and before.tables != hashes:
            raise UserError(
                f"--train_file or --eval_file has changed since {run} was trained on it. "
                "Undo that, or use a new --output_dir."
            )
        config = _resolve(plan, data, len(start.tokenizer), devices)
        if devices.is_chief:
            _keep_copies(run, paths, hashes)
        rows = len(data.train.indexes)
        steps_in_epoch = math.ceil(rows / config.training.train_batch_size)
        if not training.is_finished(checkpoint, config.training, steps_in_epoch):
            _train(run, config, devices, data, hashes, start, checkpoint)
        elif devices.is_chief:
            training.complete_folder(run, config)

        best, spec = run.checkpoint(), data.task.spec
        results = best.state.evaluation | {"task": spec.task, "labels": spec.labels}
        results |= {"train_rows": rows, "eval_rows": len(data.heldout.indexes)}
        if not devices.is_chief:
            return Result(run.path, None, best.state.step, results)
        storage.write_record(run.results, RESULTS_VERSION, results)
        return Result(run.path, exporting.export_when_done(run, best), best.state.step, results)


def _table_paths(plan: Plan[Finetuning]) -> dict[str, Path]:
    """By flag. The run's own copy stands in for a table that has moved or gone."""
    named = {"train_file": plan.config.task.train_file, "eval_file": plan.config.task.eval_file}
    paths = {flag: Path(name).expanduser() for flag, name in named.items() if name}
    for flag, path in paths.items():
        copy = next((plan.run.tables / flag).glob("*"), None)
        if copy and plan.resumes and not path.exists():
            log.info("%s is gone, so the run's own copy is read: %s", path, copy)
            paths[flag] = copy
    return paths


def _keep_copies(run: Run, paths: dict[str, Path], hashes: dict[str, str]) -> None:
    for flag, path in paths.items():
        if not any(storage.sha256_of(x) == hashes[flag] for x in (run.tables / flag).glob("*")):
            with storage.new_folder(run.tables / flag) as folder:
                shutil.copyfile(path, folder / path.name)


def _read(config: Finetuning, paths: dict[str, Path], tokenizer: Tokenizer) -> _Labelled:
    asked = config.task
    tables = [table.read_table(str(path), config.reading, flag) for flag, path in paths.items()]
    label_columns = table.choose_label_columns(tables[0], asked.label_column)
    text_columns = table.choose_text_columns(tables[0], label_columns)
    name = asked.task or guess_task(tables[0], label_columns)
    labels = task_class(name).find_labels(tables[0], label_columns, is_guessed=not asked.task)
    task = task_class(name)(TaskSpec(name, labels, asked.head, text_columns), asked.loss)

    targets = [task.read_targets(one, one.find(label_columns, "label_column")) for one in tables]
    texts = [one.texts(text_columns) for one in tables]
    splits = [
        Split(Texts(columns, tokenizer, asked.max_seq_length), found, np.arange(len(found)))
        for columns, found in zip(texts, targets, strict=True)
    ]
    train, heldout = splits if len(splits) == 2 else _hold_out(splits[0], texts[0], task)
    log.info(
        "Task: %s of %s%s, from %s. %s rows to train on, %s held out.",
        name, ", ".join(label_columns), f" ({len(labels)} labels)" if len(labels) > 1 else "",
        " and ".join(text_columns), f"{len(train.indexes):,}", f"{len(heldout.indexes):,}",
    )  # fmt: skip
    if (held := len(heldout.indexes)) < _FEW_HELDOUT_ROWS:
        log.warning("With %d rows held out, the scores and the verdict are rough.", held)
    task.fit(trained_on := train.targets[train.indexes])
    weights = task.class_weights(asked.class_weights, trained_on)
    return _Labelled(task, label_columns, train, heldout, weights)


def _hold_out(whole: Split, texts: list[list[str]], task: Task) -> list[Split]:
    """The same for every seed. Copies of a text stay together, and each label is trained on."""
    first_copy: dict[tuple[str, ...], int] = {}
    rows = enumerate(zip(*texts, strict=True))
    groups = np.array([first_copy.setdefault(row, index) for index, row in rows])
    order = np.random.default_rng(0).permutation(np.unique(groups))
    order = order[~np.isin(order, groups[task.never_held_out(whole.targets)])]
    count = min(_MOST_HELDOUT_ROWS, math.ceil(_HELDOUT_FRACTION * len(first_copy)))
    held = np.isin(groups, order[:count])
    if held.all() or not held.any():
        raise UserError(
            "--train_file has too few different texts to hold any out. Name an --eval_file."
        )
    return [whole._replace(indexes=np.flatnonzero(side)) for side in (~held, held)]


def _resolve(
    plan: Plan[Finetuning], data: _Labelled, vocab_size: int, devices: Devices
) -> Finetuning:
    """What the tables showed is stored with the settings, so a resumed run need not guess."""
    task, lengths, rows = data.task, data.train.texts.lengths, len(data.train.indexes)
    shown = {"task": task.spec.task, "loss": task.loss_name}
    shown["label_column"] = ",".join(data.label_columns)
    shown["text_column"] = ",".join(task.spec.text_columns)
    size = Data(vocab_size, rows * math.ceil(lengths.mean()), rows, int(lengths.max()), shown)
    return plan.resolve(size, devices.hardware())


def _train(
    run: Run,
    config: Finetuning,
    devices: Devices,
    data: _Labelled,
    hashes: dict[str, str],
    start: PretrainedModel,
    checkpoint: Checkpoint | None,
) -> None:
    if devices.is_chief and not checkpoint:
        save_vocabulary(run.vocab, start.tokenizer, {"model": config.task.model})
    devices.wait_for_all()
    manifest = FinetuningManifest(
        settings=config.settings.as_dict(),
        model=config.model,
        max_length=config.task.max_seq_length,
        vocabulary=vocabulary_hash(run.vocab),
        tables=hashes,
        task_head=data.task.spec,
        used_rows_only=True,
        target_scale=data.task.target_scale,
    )
    if checkpoint and isinstance(checkpoint.manifest, FinetuningManifest):
        manifest = dataclasses.replace(checkpoint.manifest, settings=manifest.settings)
    every_id = np.arange(config.model.vocab_size)
    ids = data.train.texts.used_ids() if manifest.used_rows_only else every_id
    devices.keep(config.training.replicas)
    with devices.strategy.scope():
        head = data.task.make_head(config.model, devices.policy)
        model, splits = TaskModel(config.model, head, devices.policy), (data.train, data.heldout)
        task = FinetuningTask(model, data.task, splits, data.class_weights, ids, config.training)
    seed = config.training.random_seed
    initial = functools.partial(continued_weights, model, start, start.tokenizer, seed)
    training.train(task, config, devices, run, manifest, checkpoint or initial)
