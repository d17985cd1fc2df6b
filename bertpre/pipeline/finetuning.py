"""A fine-tuning run: tables in, the best model and results.json out."""

import dataclasses
import logging
import math
from typing import Any, NamedTuple

import numpy as np

from bertpre import storage
from bertpre.config import FinetuneConfig
from bertpre.config.recipes import with_finetuning_recipe
from bertpre.errors import UserError
from bertpre.export.reading import open_model
from bertpre.export.saved import Saved, TaskHead
from bertpre.finetune import labels, table
from bertpre.finetune.examples import Examples
from bertpre.finetune.task import LOSSES_OF_TASK, FinetuningTask, Split, target_scale
from bertpre.model.classifier import Classifier
from bertpre.model.parts import set_weights
from bertpre.pipeline import reporting, session, starting
from bertpre.pipeline.exporting import export_when_done
from bertpre.pipeline.result import Result
from bertpre.pipeline.settings import Plan
from bertpre.training.checkpoints import Checkpoint, Checkpoints
from bertpre.training.devices import Devices
from bertpre.training.loop import Loop
from bertpre.vocab.files import save_vocabulary, vocabulary_hash

log = logging.getLogger(__name__)

RESULTS_VERSION = 1
_HELDOUT_SHARE, _FEW_HELDOUT_ROWS, _MOST_HELDOUT_ROWS = 0.1, 30, 5000


class _Data(NamedTuple):
    config: FinetuneConfig  # with what was guessed filled in
    head: TaskHead
    train: Split
    heldout: Split
    class_weights: np.ndarray
    hashes: dict[str, str]


def finetune(plan: Plan[FinetuneConfig]) -> Result:
    run, asked = plan.run, plan.config.finetuning
    if not asked.model or not asked.train_file:
        raise UserError("Name the model with --model, and the labelled table with --train_file.")
    with session.training_session(plan) as devices:
        checkpoint = session.checkpoint_to_resume(plan, devices)
        start = Saved.from_checkpoint(run, checkpoint) if checkpoint else open_model(asked.model)
        data = _read(plan.config, start)
        rows, length = len(data.train.indexes), math.ceil(data.train.examples.lengths.mean())
        speed = devices.from_chief(devices.flops_per_second)
        config = with_finetuning_recipe(data.config, start.shape, rows, length, speed)
        if checkpoint and checkpoint.made_from["tables"] != data.hashes:
            raise UserError(
                f"--train_file or --eval_file has changed since {run} was trained on it. "
                "Undo that, or use a new --output_dir."
            )
        steps_in_epoch = math.ceil(rows / (config.training.train_batch_size or 1))
        if not session.is_finished(checkpoint, config.training, steps_in_epoch):
            if devices.is_chief:
                plan.with_config(config).save()
            if devices.is_chief and not checkpoint:
                save_vocabulary(run.vocab, start.tokenizer, {"model": asked.model})
            devices.wait_for_all()
            loop = _make_loop(plan.with_config(config), devices, data, start, checkpoint)
            with reporting.kept_up_to_date(run, devices.is_chief) as refresh_report:
                loop.run(refresh_report)
        reporting.write_if_stale(run, devices.is_chief)
        best = Checkpoints(run.checkpoints).choose("best").state
        results = best.evaluation | {"task": data.head.task, "labels": data.head.labels}
        results |= {"train_rows": rows, "eval_rows": len(data.heldout.indexes)}
        if not devices.is_chief:
            return Result(run.path, None, best.step, results)
        storage.write_record(run.results, RESULTS_VERSION, results)
        return Result(run.path, export_when_done(run, "best"), best.step, results)


def _read(config: FinetuneConfig, start: Saved) -> _Data:
    asked, positions = config.finetuning, start.shape.max_position_embeddings
    length = asked.max_seq_length or start.max_length
    if length > positions:
        raise UserError(
            f"--max_seq_length={length} is beyond the {positions} rows of {start.name}'s position "
            "table. Shorten it, or first pretrain at that length with --init_checkpoint."
        )
    files = {x: getattr(asked, x) for x in ("train_file", "eval_file") if getattr(asked, x)}
    tables = [table.read_table(name, config.reading, flag) for flag, name in files.items()]
    label_columns = table.choose_label_columns(tables[0], asked.label_column)
    text_columns = table.choose_text_columns(tables[0], label_columns)
    task, names = labels.describe_task(tables[0], label_columns, asked.task)
    head = TaskHead(task, names, asked.head, text_columns)
    losses = LOSSES_OF_TASK[task]
    if asked.loss and asked.loss not in losses:
        raise UserError(f"--loss={asked.loss} does not suit {task}. Use {' or '.join(losses)}.")

    targets = [labels.read_targets(one, label_columns, head) for one in tables]
    texts = [one.texts(text_columns) for one in tables]
    splits = [
        Split(Examples(columns, start.tokenizer, length), found, np.arange(len(found)))
        for columns, found in zip(texts, targets, strict=True)
    ]
    if len(splits) == 1:
        splits = _hold_out(splits[0], texts[0], head)
    log.info(
        "Task: %s of %s%s, from %s. %s rows to train on, %s held out.",
        task, ", ".join(label_columns), f" ({len(names)} labels)" * (task != "regression"),
        " and ".join(text_columns), *(f"{len(split.indexes):,}" for split in splits),
    )  # fmt: skip
    if (held := len(splits[1].indexes)) < _FEW_HELDOUT_ROWS:
        log.warning("With %d rows held out, the scores and the verdict are rough.", held)
    guessed = {"task": task, "loss": losses[0], "max_seq_length": length}
    guessed |= {"label_column": ",".join(label_columns), "text_column": ",".join(text_columns)}
    hashes = {flag: storage.sha256_of(x.source.path) for flag, x in zip(files, tables, strict=True)}
    weights = labels.class_weights(asked.class_weights, head, targets[0][splits[0].indexes])
    return _Data(config.fill(guessed), head, splits[0], splits[1], weights, hashes)


def _hold_out(whole: Split, texts: list[list[str]], head: TaskHead) -> list[Split]:
    """The same for every seed. Copies of a text stay together, and each label is trained on."""
    first_copy: dict[tuple[str, ...], int] = {}
    rows = enumerate(zip(*texts, strict=True))
    groups = np.array([first_copy.setdefault(row, index) for index, row in rows])
    order = np.random.default_rng(0).permutation(np.unique(groups))
    if head.task != "regression":
        order = order[~np.isin(order, groups[whole.targets.argmax(axis=0)])]
    count = min(_MOST_HELDOUT_ROWS, math.ceil(_HELDOUT_SHARE * len(first_copy)))
    held = np.isin(groups, order[:count])
    if held.all() or not held.any():
        raise UserError(
            "--train_file has too few different texts to hold any out. Name an --eval_file."
        )
    return [whole._replace(indexes=np.flatnonzero(side)) for side in (~held, held)]


def _make_loop(
    plan: Plan[FinetuneConfig],
    devices: Devices,
    data: _Data,
    start: Saved,
    checkpoint: Checkpoint | None,
) -> Loop:
    config, asked, values = plan.config, plan.config.finetuning, plan.config.as_dict()
    shape = dataclasses.replace(
        start.shape,
        vocab_size=len(start.tokenizer),
        hidden_dropout_prob=asked.hidden_dropout_prob,
        attention_probs_dropout_prob=asked.attention_probs_dropout_prob,
    )
    with devices.strategy.scope():
        model = Classifier(shape, len(data.head.labels), asked.head, devices.policy)
    model.encoder.recompute = config.devices.recompute_activations
    if checkpoint:
        set_weights(model, checkpoint.weights())
    else:
        seed = config.training.random_seed
        set_weights(model, starting.continued_weights(model, start, start.tokenizer, seed))
    # A checkpoint without this mark has optimizer state for every row of the token table.
    used_rows_only = not checkpoint or checkpoint.made_from.get("used_rows_only", False)
    ids = data.train.examples.used_ids() if used_rows_only else np.arange(shape.vocab_size)
    with devices.strategy.scope():
        model.encoder.embeddings.choose_rows(ids)
    loss, weights = values["loss"], data.class_weights
    task = FinetuningTask(
        model, data.head, data.train, data.heldout, loss, weights, config.training
    )
    made_from: dict[str, Any] = {
        "settings": values,
        "shape": dataclasses.asdict(shape),
        "max_length": values["max_seq_length"],
        "vocabulary": vocabulary_hash(plan.run.vocab),
        "tables": data.hashes,
        "used_rows_only": used_rows_only,
        "task_head": dataclasses.asdict(data.head),
    }
    if data.head.task == "regression":
        made_from["target_scale"] = target_scale(data.train, data.head)
    length = int(data.train.examples.lengths.max())
    parts = session.accumulation_steps(shape, values["train_batch_size"], length, 0, devices)
    loop = Loop(
        task, config.fill({"gradient_accumulation_steps": parts}), devices, plan.run, made_from
    )
    if checkpoint:
        loop.restore(checkpoint)
    return loop
