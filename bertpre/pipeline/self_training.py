"""Self-training: a teacher labels more text, and a fresh copy of the pretrained model learns it."""

import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertpre import storage
from bertpre.config import recipes
from bertpre.config.hardware import Hardware
from bertpre.config.resolved import Budget, Finetuning
from bertpre.dataset.examples import Examples
from bertpre.dataset.labelled import Columns
from bertpre.dataset.sequences import Encoding
from bertpre.dataset.unlabelled import LONGEST_PIECE, Unlabelled, more_text
from bertpre.errors import UserError
from bertpre.model.runner import Runner
from bertpre.pipeline.judging import Judge
from bertpre.pipeline.labelled import TaskData
from bertpre.pretrained.reading import open_model
from bertpre.progress import Progress
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.folder import Run
from bertpre.run.metrics import read_records
from bertpre.tasks import task_of
from bertpre.tasks.calibration import best_weights
from bertpre.tasks.classification import MOST_SVM_LABELS
from bertpre.tasks.scoring import compare
from bertpre.tasks.table import TableTask
from bertpre.tasks.word_vectors import TEXTS_WANTED, WordVectors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FIRST_STAGE_FRACTION = 0.4  # of --max_minutes
_CLOSE = 0.03  # the lead in the score, past which the baseline has little to teach
_MOST_TEXTS, _TEXTS_PER_ROW, _MOST_LOGITS, _AT_ONCE = 200_000, 100, 50_000_000, 4096
_MINUTES_WITHOUT_BUDGET, _EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 4, 1.5, 300, 10
_STEPS_FOR_A_LARGER_BATCH = 1000
_FEWEST_FOR_VECTORS = 20_000  # texts
_FIX = "Delete the student folder, and run the same command."

Teacher = Callable[[Columns], np.ndarray]


class Lesson(NamedTuple):
    texts: Columns
    logits: np.ndarray  # [texts, labels]
    record: dict[str, Any]


def is_worthwhile(judge: Judge, data: TaskData, run: Run) -> bool:
    if (epochs := read_records(run.metrics)[-1]["epoch"]) < 1:
        log.info(
            "The first model has had only %.2f epochs, so it gets the rest of the time.", epochs
        )
        return False
    rows, first = data.validation, run.own_checkpoint()
    sides = judge.predict(first, rows), judge.baseline(data.first_rows)(rows)
    ours, theirs = (judge.score(x, rows) for x in sides)
    compared = compare((data.task, sides[0]), (data.task, sides[1]), rows.targets, data.headline)
    standard_error = np.ptp(compared["interval"]) / 4
    is_close = bool(ours - standard_error < theirs + _CLOSE)
    log.info(
        "On %s rows of the training file, held out, the model's %s is %.3f and TF-IDF's %.3f: %s.",
        f"{len(rows):,}", data.headline, ours, theirs,
        "the two now teach a student" if is_close else "there is no self-training",
    )  # fmt: skip
    return is_close


def prefers_student(judge: Judge, data: TaskData, first: Checkpoint, student: Checkpoint) -> bool:
    """The first model's step was chosen on these rows, so it must lead by a standard error."""
    rows = data.heldout
    sides = ((data.task, judge.predict(x, rows)) for x in (first, student))
    compared = compare(next(sides), next(sides), rows.targets, data.headline)
    return bool(compared["difference"] <= np.ptp(compared["interval"]) / 4)


def open_teacher(name: str, task: TableTask) -> Teacher:
    """Its logits in our labels' order, and for regression in our units."""
    pretrained = open_model(name)
    theirs = task_of(pretrained)
    if not isinstance(theirs, TableTask) or theirs.spec.task != task.spec.task:
        raise UserError(
            f"--teacher={name} is not fine-tuned for {task.spec.task}. Name one that is."
        )
    if len(theirs.spec.text_columns) not in (0, len(task.spec.text_columns)):
        raise UserError(f"--teacher={name} reads {' and '.join(theirs.spec.text_columns)}.")
    names, ours = ([x.casefold() for x in one.labels] for one in (theirs, task))
    are_numbered = len(ours) == 1 or ours == [str(i) for i in range(len(ours))]
    if are_numbered and set(names) != set(ours) and len(names) == len(ours):
        log.info("The teacher's labels are taken in their order: %s.", ", ".join(theirs.labels))
        names = ours
    if sorted(names) != sorted(ours):
        raise UserError(
            f"--teacher={name} has the labels {', '.join(theirs.labels[:20])}, and the table has "
            f"{', '.join(task.labels[:20])}. Rename the table's labels, or name another teacher."
        )
    order = list(range(len(ours))) if names == ours else [names.index(x) for x in ours]
    encoding = Encoding(pretrained.tokenizer, pretrained.max_length)
    runner = Runner(theirs.load_model(pretrained), encoding, name=name)
    mean, deviation = task.target_scale
    return lambda texts: (theirs.predict(runner, texts)[:, order] - mean) / deviation


def _may_learn_vectors(config: Finetuning, task: TableTask) -> bool:
    """With more labels the linear model is naive Bayes, which needs counts."""
    asked = config.task
    return asked.baseline and not asked.teacher and len(task.labels) <= MOST_SVM_LABELS


def _ensemble(
    config: Finetuning, judge: Judge, data: TaskData, first: Checkpoint, corpus: list[str]
) -> tuple[Teacher, dict[str, Any]]:
    task = data.task
    assert isinstance(task, TableTask)
    groups: list[Callable[[Columns], list[np.ndarray]]]
    groups = [lambda texts: [task.predict(judge.runner(first), texts)]]
    if config.task.baseline:
        groups.append(judge.tfidf.fit_with(task.teaching_models(), data.first_rows))
    if len(corpus) >= _FEWEST_FOR_VECTORS and _may_learn_vectors(config, task):
        log.info("Learning word vectors from --unlabeled_file, for the teacher.")
        vectors = WordVectors(corpus, data.encoding.tokenizer)
        groups.append(
            task.tfidf(data.train, data.is_weighted, vectors).fit_with([], data.first_rows)
        )

    def members(texts: Columns) -> list[np.ndarray]:
        return [logits for group in groups for logits in group(texts)]

    found = members(data.validation.texts)
    weights = best_weights(found, task.as_soft_targets(data.validation.targets), task.link)
    weights = weights if weights.any() else np.ones_like(weights)
    return lambda texts: np.stack(members(texts), axis=-1) @ weights, {"weights": weights.tolist()}


def _minutes_left(config: Finetuning, first_seconds: float) -> float:
    return max(0.0, config.training.budget.minutes - first_seconds / 60)


def _texts_and_batch_size(
    config: Finetuning, data: TaskData, hardware: Hardware, length: float
) -> tuple[int, int]:
    """What the time allows, by the model's arithmetic, so that it is the same on a busy machine."""
    minutes = config.training.budget.minutes * (1 - FIRST_STAGE_FRACTION)
    minutes = _MINUTES_WITHOUT_BUDGET if math.isinf(minutes) else minutes
    characters, rows = np.mean([len(text) for text in data.train.texts[0]]), len(data.train)
    step = config.step._replace(length=math.ceil(length * min(1, LONGEST_PIECE / characters)))
    examples = hardware.steps_per_minute(step) * minutes * step.batch_size
    most = min(_MOST_TEXTS, _TEXTS_PER_ROW * rows, _MOST_LOGITS // len(data.task.labels))
    count = int(min(most, max(rows, examples / _EPOCHS - rows)))
    if "train_batch_size" in config.settings.given():
        return count, step.batch_size
    # With the first model's batch, a step on these short texts would be mostly the optimizer's.
    size = recipes.finetuning_batch_size(config.model, count + rows, data.task.spec.task)
    size = recipes.halved_batch_size(
        size, step.batch_size, lambda size: examples / size, _STEPS_FOR_A_LARGER_BATCH
    )
    return count, max(size, step.batch_size)


def write_lesson(
    run: Run, config: Finetuning, data: TaskData, judge: Judge, hardware: Hardware, length: float
) -> None:
    """Unless the student's folder has one from this first stage. `length` is a row's mean."""
    student, last, task = run.student, run.own_checkpoint("last"), data.task
    assert isinstance(task, TableTask)
    if student.labels.exists() and _record(student.labels)["first_sha256"] == last.weights_sha256:
        return
    if student.checkpoints.steps():
        log.warning(
            "The first model has changed. Its student is kept as %s.",
            storage.set_aside(student.path),
        )
    started, asked = time.perf_counter(), config.task
    count, batch_size = _texts_and_batch_size(config, data, hardware, length)
    seed = config.training.random_seed
    seconds = 20 * _minutes_left(config, last.state.seconds)  # a third of the time left
    source = Unlabelled(asked.unlabeled_file, task.spec.text_columns, seconds / 2)
    sampled = TEXTS_WANTED if _may_learn_vectors(config, task) else 0
    texts, corpus = more_text(data.train, data.heldout, source, count, seed, sampled)
    if asked.teacher:
        teacher, record = open_teacher(asked.teacher, task), dict[str, Any](model=asked.teacher)
    else:
        teacher, record = _ensemble(config, judge, data, run.own_checkpoint(), corpus)
    record[data.headline] = score = judge.score(teacher(data.heldout.texts), data.heldout)
    log.info("Held out, the teacher's %s is %.3f.", data.headline, score)
    logits, deadline = [np.zeros((0, len(task.labels)))], started + seconds
    with Progress("Labelling") as progress:
        for start in range(0, len(texts[0]), _AT_ONCE):
            logits.append(teacher([column[start : start + _AT_ONCE] for column in texts]))
            progress.update((start + _AT_ONCE) / len(texts[0]))
            if time.perf_counter() > deadline and start + _AT_ONCE < len(texts[0]):
                log.info("--max_minutes leaves time to label only %s.", f"{start + _AT_ONCE:,}")
                break
    found = np.concatenate(logits, dtype=np.float32)
    with storage.new_folder(student.labels) as folder:
        np.save(folder / "logits.npy", found)
        (folder / "texts.json").write_text(json.dumps([x[: len(found)] for x in texts]))
        fields = {"first_sha256": last.weights_sha256, "teacher": record, "texts": len(found)}
        fields |= {"seconds": last.state.seconds + time.perf_counter() - started}
        fields |= {"batch_size": batch_size}
        storage.write_record(
            folder / "record.json", FORMAT_VERSION, fields | {"files": storage.hash_files(folder)}
        )


def _record(folder: Path) -> dict[str, Any]:
    return storage.read_record(folder / "record.json", FORMAT_VERSION, _FIX)


def read_lesson(folder: Path) -> Lesson:
    record = _record(folder)
    if changed := storage.first_changed(folder, record["files"]):
        raise UserError(f"{changed} is missing, truncated or altered. {_FIX}")
    texts = json.loads((folder / "texts.json").read_text())
    return Lesson(texts, np.load(folder / "logits.npy"), record)


def student_examples(lesson: Lesson, data: TaskData) -> Examples:
    """The teacher's soft labels, and the real ones."""
    task = data.task
    assert isinstance(task, TableTask)
    texts = [[*a, *b] for a, b in zip(lesson.texts, data.train.texts, strict=True)]
    taught = len(lesson.logits)

    def targets_at(rows: np.ndarray) -> np.ndarray:
        targets = task.as_soft_targets(data.train.targets[(rows - taught).clip(min=0)])
        targets[rows < taught] = task.soft_targets(lesson.logits[rows[rows < taught]])
        return targets

    return task.examples_of(texts, targets_at, data.encoding)


def student_config(
    config: Finetuning, lesson: Lesson, examples: Examples, hardware: Hardware
) -> Finetuning:
    """Soft labels on many texts need no dropout, and few epochs."""
    size = lesson.record.get("batch_size", config.training.train_batch_size)
    steps_in_epoch = math.ceil(len(examples) / size)
    epochs = min(_MOST_EPOCHS, max(_EPOCHS, _FEWEST_STEPS / steps_in_epoch))
    budget = Budget(math.inf, epochs, max(0.01, _minutes_left(config, lesson.record["seconds"])))
    warmup = math.ceil(0.04 * epochs * steps_in_epoch)
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    minutes = None if math.isinf(budget.minutes) else budget.minutes
    changed = {"num_train_steps": None, "num_train_epochs": epochs, "max_minutes": minutes}
    changed |= {"train_batch_size": size, "num_warmup_steps": warmup}
    step = config.step._replace(batch_size=size, length=examples.tokens(int(examples.sizes.max())))
    micro_batches = config.settings.devices.gradient_accumulation_steps or hardware.micro_batches(
        step
    )
    return dataclasses.replace(
        config,
        settings=config.settings.with_derived(changed | dropout),
        model=dataclasses.replace(
            config.model, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        ),
        optimization=config.optimization._replace(num_warmup_steps=warmup),
        training=config.training._replace(
            budget=budget, train_batch_size=size, gradient_accumulation_steps=micro_batches
        ),
        step=step,
    )
