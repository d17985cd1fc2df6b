"""Self-training: a teacher labels more text, and a fresh copy of the pretrained model learns it."""

import dataclasses
import heapq
import json
import logging
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from bertpre import migrate, storage
from bertpre.config import CorpusConfig, FinetuneConfig, ReadingConfig, TaskConfig, recipes
from bertpre.config.hardware import Workload
from bertpre.config.resolve import Resolved
from bertpre.dataset.sequences import Columns, Examples
from bertpre.errors import UserError
from bertpre.finetuning.data import TaskData
from bertpre.finetuning.results import Judge, Scored
from bertpre.pretrained import open_model
from bertpre.progress import Progress
from bertpre.read.corpus import Corpus
from bertpre.read.files import find_files
from bertpre.read.tables import Table
from bertpre.read.text import cut_up, split_sentences, text_key
from bertpre.run import Run
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import counted, format_metrics, read_records
from bertpre.run.timer import Timer, now
from bertpre.runner import Placement, Runner
from bertpre.tasks import task_of
from bertpre.tasks.base import Labelled, Metrics, Task
from bertpre.tasks.classification import MOST_SVM_LABELS
from bertpre.tasks.tfidf import TEXTS_WANTED, WordVectors
from bertpre.tasks.whole_text import WholeTextTask, best_weights

log = logging.getLogger(__name__)


FORMAT_VERSION = 2
FIRST_STAGE_FRACTION = 0.4  # of --max_minutes
LENGTHS = ("num_train_steps", "num_train_epochs")  # the budgets that limit each stage on its own
_CLOSE = 0.03  # the lead in the score, past which the baseline has little to teach
_MOST_TEXTS, _TEXTS_PER_ROW, _MOST_LOGITS, _AT_ONCE = 200_000, 100, 50_000_000, 4096
_MINUTES_WITHOUT_BUDGET, _EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 4, 1.5, 300, 10
_STEPS_FOR_A_LARGER_BATCH = 1000
_AT_FIRST = 64  # texts, which show how fast the teacher is
_FEWEST_FOR_VECTORS = 20_000  # texts
_TEACHING_MODELS = ("TF-IDF with a weighted SVM", "TF-IDF with naive Bayes")  # in the task's order
_FIX = "Delete the student folder, and run the same command."

Labeller = Callable[[Columns], np.ndarray]  # a teacher: from texts to their logits
# In characters. Each text gets one label, so many short ones teach more than a few long ones.
LONGEST_PIECE = 300
_LONGEST_WORD = 20  # on average; past it, a text has no spaces to crop at


class Lesson(NamedTuple):
    texts: Columns
    logits: np.ndarray  # [texts, labels]
    record: dict[str, Any]
    rivals: dict[str, np.ndarray]  # the held-out logits of the teacher's simple members, by name


def _teachable(data: TaskData) -> WholeTextTask:
    assert data.task.can_self_train
    return cast(WholeTextTask, data.task)


def _lead(judge: Judge, data: TaskData, ours: Scored, theirs: Scored) -> tuple[Metrics, float]:
    """On the choosing rows, and its standard error."""
    compared = judge.lead(ours, theirs, data.roles.choosing)
    return compared, float(np.ptp(compared["interval"]) / 4)


def is_worthwhile(judge: Judge, data: TaskData, run: Run) -> bool:
    if read_records(run.metrics)[-1]["epoch"] < 1:
        log.info("The first model has had less than an epoch, so there is no self-training.")
        return False
    task = data.task
    ours = Scored(task, judge.heldout(run.own_checkpoint()))
    compared, standard_error = _lead(judge, data, ours, Scored(task, judge.baseline))
    lead, their_score = compared["difference"], compared[task.headline]
    is_close = bool(lead - standard_error < _CLOSE)
    log.info(
        "On the %s that choose, the model has %s and TF-IDF %s: %s.",
        counted(len(data.roles.choosing), "held-out row"),
        format_metrics({task.headline: their_score + lead}),
        format_metrics({task.headline: their_score}),
        "the two now teach a student" if is_close else "there is no self-training",
    )
    return is_close


def prefers_student(judge: Judge, data: TaskData, first: Scored, student: Scored) -> bool:
    """The first model's step was chosen on these rows, so it must lead by a standard error."""
    compared, standard_error = _lead(judge, data, first, student)
    return bool(compared["difference"] <= standard_error)


def open_teacher(name: str, task: Task, placement: Placement) -> Labeller:
    """Its logits in our labels' order, and for regression in our units."""
    pretrained = open_model(name)
    theirs = task_of(pretrained)
    if not theirs or theirs.spec.task != task.spec.task:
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
    runner = Runner.of(pretrained, theirs.head, pretrained.max_length, placement)
    mean, deviation = task.target_scale
    return lambda texts: (theirs.predict(runner, texts)[:, order] - mean) / deviation


def _may_learn_vectors(asked: TaskConfig, task: Task) -> bool:
    """With more labels the linear model is naive Bayes, which needs counts."""
    return asked.baseline and not asked.teacher and len(task.labels) <= MOST_SVM_LABELS


def _ensemble(
    asked: TaskConfig, judge: Judge, data: TaskData, first: Checkpoint, corpus: list[str]
) -> tuple[Labeller, np.ndarray, dict[str, Any], dict[str, np.ndarray]]:
    """The teacher, its held-out logits, its record, and `Lesson.rivals`."""
    task, names = _teachable(data), list[str]()
    groups: list[Callable[[Columns], list[np.ndarray]]] = []
    if asked.baseline:
        groups.append(task.tfidf(data.train).fit(others := task.teaching_models()))
        names += _TEACHING_MODELS[: len(others)]
    if len(corpus) >= _FEWEST_FOR_VECTORS and _may_learn_vectors(asked, task):
        log.info("Learning word vectors from --unlabeled_file, for the teacher.")
        vectors = WordVectors(corpus, data.encoding.tokenizer)
        groups.append(task.tfidf(data.train, vectors).fit())
        names.append("a linear model on word vectors")

    def simple_members(texts: Columns) -> list[np.ndarray]:
        return [logits for group in groups for logits in group(texts)]

    def teacher(texts: Columns) -> np.ndarray:
        members = [task.predict(judge.runner(first), texts), *simple_members(texts)]
        return np.stack(members, axis=-1) @ weights

    found, choosing = (
        [judge.heldout(first), *simple_members(data.heldout.texts)],
        data.roles.choosing,
    )
    targets = task.as_soft_targets(data.heldout.targets[choosing])
    weights = best_weights([x[choosing] for x in found], targets, task.link)
    weights = weights if weights.any() else np.ones_like(weights)
    rivals = dict(zip(names, found[2:], strict=True))  # after the first model and the baseline
    return teacher, np.stack(found, axis=-1) @ weights, {"weights": weights.tolist()}, rivals


def _labelled(teacher: Labeller, texts: Columns, labels: int, deadline: float) -> np.ndarray:
    """[texts, labels] Of the first texts alone, if the time runs out."""
    logits, done, total, started = [np.zeros((0, labels))], 0, len(texts[0]), now()
    count = _AT_ONCE if math.isinf(deadline) else _AT_FIRST
    with Progress("Labelling") as progress:
        while done < total and count:
            logits.append(teacher([column[done : done + count] for column in texts]))
            done += len(logits[-1])
            progress.update(done / total)
            possible = max(0.0, deadline - now()) * done / max(1e-9, now() - started)
            count = int(min(_AT_ONCE, 4 * count, possible))
    if done < total:
        log.info(
            "--max_minutes leaves the teacher time for %s of %s texts.", f"{done:,}", f"{total:,}"
        )
    return np.concatenate(logits)


def _teachers_score(teacher: Labeller, data: TaskData, deadline: float) -> float:
    """On as many held-out rows as there is time for."""
    rows = data.heldout.take(np.random.default_rng(0).permutation(data.roles.scored))
    logits = _labelled(teacher, rows.texts, len(data.task.labels), deadline)
    return data.task.metrics(logits, rows.targets[: len(logits)])[data.task.headline]


def student_seconds(resolved: Resolved[FinetuneConfig], data: TaskData, length: float) -> float:
    """An estimate of labelling and of the student's steps. `length` is a row's mean."""
    count, size = _texts_and_batch_size(resolved, data, length)
    step = _students_step(resolved, data, length)._replace(batch_size=size)
    steps_in_epoch = (count + len(data.train)) / size
    steps = min((_epochs(steps_in_epoch) + 1 / 3) * steps_in_epoch, resolved.budget.steps)
    return 60 * steps / resolved.hardware.steps_per_minute(step)


def _epochs(steps_in_epoch: float) -> float:
    return min(_MOST_EPOCHS, max(_EPOCHS, _FEWEST_STEPS / steps_in_epoch))


def _students_step(resolved: Resolved[FinetuneConfig], data: TaskData, length: float) -> Workload:
    characters = np.mean([len(text) for text in data.train.texts[0]])
    return resolved.step._replace(length=math.ceil(length * min(1, LONGEST_PIECE / characters)))


def _texts_and_batch_size(
    resolved: Resolved[FinetuneConfig], data: TaskData, length: float
) -> tuple[int, int]:
    """What the budget allows, by the model's arithmetic, which is the same on a busy machine."""
    config, hardware = resolved.config, resolved.hardware
    step, rows = _students_step(resolved, data, length), len(data.train)
    minutes = hardware.training_minutes(config.training.budget.minutes, step)
    minutes = (
        _MINUTES_WITHOUT_BUDGET if math.isinf(minutes) else minutes * (1 - FIRST_STAGE_FRACTION)
    )
    steps = min(hardware.steps_per_minute(step) * minutes, config.training.budget.steps)
    examples = steps * step.batch_size
    most = min(_MOST_TEXTS, _TEXTS_PER_ROW * rows, _MOST_LOGITS // len(data.task.labels))
    count = int(min(most, max(rows, examples / _EPOCHS - rows)))
    if "train_batch_size" in config.given():
        return count, step.batch_size
    # With the first model's batch, a step on these short texts would be mostly the optimizer's.
    size = recipes.finetuning_batch_size(resolved.model, count + rows)
    size = recipes.halved_batch_size(
        size, step.batch_size, lambda size: examples / size, _STEPS_FOR_A_LARGER_BATCH
    )
    return count, max(size, step.batch_size)


def write_lesson(
    run: Run,
    resolved: Resolved[FinetuneConfig],
    data: TaskData,
    judge: Judge,
    length: float,
    timer: Timer,
) -> None:
    """Unless the student's folder has one from this first stage. `length` is a row's mean."""
    student, last, task = run.student, run.own_checkpoint("last"), data.task
    if student.labels.exists() and _record(student.labels)["first_sha256"] == last.weights_sha256:
        return
    if student.checkpoints.steps():
        kept = storage.set_aside(student.path)
        log.warning("The first model has changed. Its student is kept as %s.", kept)
    config, asked, first = resolved.config, resolved.config.finetuning, run.own_checkpoint()
    judge.heldout(first)  # the results need it, and its time is better known than guessed
    count, batch_size = _texts_and_batch_size(resolved, data, length)
    seed = config.training.random_seed
    seconds = max(0.0, timer.spare - timer.costs.compiling - timer.costs.evaluation) / 3
    began, deadline = now(), now() + seconds  # the student has the other two thirds
    source = Unlabelled(asked.unlabeled_file, task.spec.text_columns, seconds / 2)
    sampled = TEXTS_WANTED if _may_learn_vectors(asked, task) else 0
    texts, corpus = more_text(data.train, data.heldout, source, count, seed, sampled)
    rivals = dict[str, np.ndarray]()
    if asked.teacher:
        teacher = open_teacher(asked.teacher, task, judge.placement)
        record = dict[str, Any](model=asked.teacher)
        logits = None if timer.is_limited else teacher(data.heldout.texts)
    else:
        corpus = corpus if now() - began < 2 * seconds / 3 else []  # word vectors take a while
        teacher, logits, record, rivals = _ensemble(asked, judge, data, first, corpus)
    if logits is None:
        score = _teachers_score(teacher, data, now() + seconds / 4)
    else:
        score = judge.scores(judge.calibrated(logits))[task.headline]
    record[task.headline] = score
    where = "On the training data" if data.roles.are_trained_on else "Held out"
    log.info("%s, the teacher has %s.", where, format_metrics({task.headline: score}))
    deadline = max(deadline, now() + seconds / 3)  # even if making the teacher took it all
    found = _labelled(teacher, texts, len(task.labels), deadline).astype(np.float32)
    with storage.new_folder(student.labels) as folder:
        np.save(folder / "logits.npy", found)
        np.save(folder / "rivals.npy", np.array(list(rivals.values())))
        (folder / "texts.json").write_text(json.dumps([x[: len(found)] for x in texts]))
        fields = {
            "first_sha256": last.weights_sha256,
            "teacher": record,
            "rivals": list(rivals),
            "texts": len(found),
            "seconds": timer.elapsed,
            "batch_size": batch_size,
            **{name: config.given().get(name) for name in LENGTHS},
        }
        storage.seal(folder, FORMAT_VERSION, fields)


def _record(folder: Path) -> dict[str, Any]:
    return storage.read_record(folder / storage.RECORD, FORMAT_VERSION, _FIX, migrate.lesson)


def read_lesson(folder: Path) -> Lesson:
    record = _record(folder)
    storage.check_files(folder, record["files"], _FIX)
    texts = json.loads((folder / "texts.json").read_text())
    rivals = {x: np.load(folder / "rivals.npy")[i] for i, x in enumerate(record["rivals"])}
    return Lesson(texts, np.load(folder / "logits.npy"), record, rivals)


def student_examples(lesson: Lesson, data: TaskData) -> Examples:
    """The teacher's soft labels, and the real ones."""
    task = _teachable(data)
    texts = [[*a, *b] for a, b in zip(lesson.texts, data.train.texts, strict=True)]
    taught = len(lesson.logits)

    def targets_at(rows: np.ndarray) -> np.ndarray:
        targets = task.as_soft_targets(data.train.targets[(rows - taught).clip(min=0)])
        targets[rows < taught] = task.soft_targets(lesson.logits[rows[rows < taught]])
        return targets

    return task.examples_of(texts, targets_at, data.encoding)


def resolve_student(
    first: Resolved[FinetuneConfig], lesson: Lesson, examples: Examples
) -> Resolved[FinetuneConfig]:
    """Soft labels on many texts need no dropout, and few epochs. A given budget limits it too."""
    config, record = first.config, lesson.record
    size = record["batch_size"] or config.training.train_batch_size
    steps_in_epoch = math.ceil(len(examples) / size)
    epochs = min(_epochs(steps_in_epoch), record["num_train_epochs"] or math.inf)
    steps = min(epochs * steps_in_epoch, record["num_train_steps"] or math.inf)
    minutes = config.training.max_minutes
    minutes = minutes and max(0.01, minutes - record["seconds"] / 60)
    dropout: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    own = {
        "num_train_steps": record["num_train_steps"],
        "num_train_epochs": epochs,
        "max_minutes": minutes,
        "train_batch_size": size,
        "num_warmup_steps": math.ceil(0.04 * steps),
    }
    step = first.step._replace(
        model=dataclasses.replace(first.model, **dropout),
        batch_size=size,
        length=examples.tokens(int(examples.sizes.max())),
    )
    return Resolved(config.with_derived(own | dropout), step, first.hardware)


class Unlabelled(NamedTuple):
    """The corpus of --unlabeled_file."""

    files: tuple[str, ...] = ()
    text_columns: Sequence[str] = ()  # of the training file; a table that has them is read by them
    most_seconds: float = math.inf

    def passages(self) -> Iterator[list[str]]:
        """The paragraphs of each."""
        path = find_files(self.files, "unlabeled_file").paths[0]
        first_rows = Table.open(path, ReadingConfig(), "unlabeled_file").peek
        names = {name for row in first_rows for name in row if not name.isdecimal()}
        column = ",".join(self.text_columns) if names >= set(self.text_columns) else None
        config = CorpusConfig(input_file=self.files, text_column=column or None)
        corpus = Corpus(config, flag="unlabeled_file")
        deadline = now() + self.most_seconds
        with Progress("Sampling") as progress:
            for number, passage in enumerate(corpus.passages(), 1):
                yield passage.paragraphs
                if number % 256 == 0:
                    progress.update(corpus.share_read)
                    if now() > deadline:
                        read = f"{corpus.share_read:.0%}"
                        log.info("--max_minutes leaves time to read %s of --unlabeled_file.", read)
                        return


class MoreText(NamedTuple):
    to_label: list[list[str]]  # columns
    pieces: list[str]  # of the corpus, in random order; the first of them are to be labelled


def more_text(
    train: Labelled, heldout: Labelled, source: Unlabelled, count: int, seed: int, sampled: int = 0
) -> MoreText:
    """Pieces of the corpus, or else crops and joins of the training rows, for a teacher to label.

    Up to `count` rows and `sampled` pieces. Held-out texts are left out, and counted.
    """
    rng, banned, dropped = random.Random(seed), set(heldout.text_keys()), set[str]()

    def is_allowed(*texts: str) -> bool:
        if (key := "\t".join(map(text_key, texts))) in banned:
            dropped.add(key)
        return key not in banned

    sample = list[str]()
    if source.files and len(train.texts) == 2:
        log.warning("--unlabeled_file holds no pairs, so crops of the training rows are used.")
    elif source.files:
        lengths = [min(len(text), LONGEST_PIECE) for text in train.texts[0]]
        passages = (x for x in source.passages() if len(x) == 1 or is_allowed(" ".join(x)))
        paragraphs = (text for passage in passages for text in passage if is_allowed(text))
        pieces = (x for text in paragraphs for x in _pieces(text, lengths, rng) if is_allowed(x))
        sample = _sample(pieces, max(count, sampled), seed)
    rows: list[tuple[str, ...]] = [(text,) for text in sample[:count]]
    from_files, originals = len(rows), list(zip(*train.texts, strict=True))
    crops = (_crop_or_join(originals, rng) for _ in range(min(count - len(rows), 10 * len(train))))
    rows += (row for row in dict.fromkeys(crops) if is_allowed(*row))
    log.info(
        "To label: %s texts of --unlabeled_file, and %s crops and joins of the training rows. "
        "Left out, since they match a held-out row: %s.",
        f"{from_files:,}", f"{len(rows) - from_files:,}", f"{len(dropped):,}",
    )  # fmt: skip
    return MoreText([[row[column] for row in rows] for column in range(len(train.texts))], sample)


def _sample(texts: Iterable[str], count: int, seed: int) -> list[str]:
    """Distinct texts, in bounded memory."""

    def first(kept: set[str]) -> list[str]:
        return heapq.nsmallest(count, kept, key=lambda x: (zlib.crc32(x.encode(), seed), x))

    kept = set[str]()
    for text in texts:
        kept.add(text)
        if len(kept) > 2 * count:
            kept = set(first(kept))
    return first(kept)


def _pieces(paragraph: str, lengths: list[int], rng: random.Random) -> Iterator[str]:
    """Runs of sentences, up to about one of these lengths."""
    if len(paragraph) <= (wanted := rng.choice(lengths)) or len(paragraph) < 100:
        yield paragraph
        return
    piece = ""
    for sentence in split_sentences(paragraph, "en"):
        if len(piece := piece + sentence) >= wanted / 2:
            yield from (x.strip() for x in cut_up(piece, max(100, 3 * wanted)))
            piece, wanted = "", rng.choice(lengths)
    if piece.strip():
        yield piece.strip()


def _crop(text: str, rng: random.Random) -> str:
    has_spaces = len(text) < _LONGEST_WORD * (text.count(" ") + 1)
    units = text.split() if has_spaces else list(text)
    fraction = rng.uniform(0.2, 0.9) * min(1, LONGEST_PIECE / max(1, len(text)))
    size = min(len(units), max(1, round(fraction * len(units))))
    start = rng.randrange(len(units) - size + 1)
    return (" " if has_spaces else "").join(units[start : start + size])


def _crop_or_join(rows: list[tuple[str, ...]], rng: random.Random) -> tuple[str, ...]:
    row, other = rng.choice(rows), rng.choice(rows)
    if len(row) == 2:  # some pairs get the second text of another
        return _crop(row[0], rng), _crop(row[1] if rng.random() < 0.7 else other[1], rng)
    if rng.random() < 0.5:
        return (_crop(row[0], rng),)
    return (f"{_crop(row[0], rng)} {_crop(other[0], rng)}",)
