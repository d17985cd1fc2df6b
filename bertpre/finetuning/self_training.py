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
from bertpre.finetuning.results import FoldJudge, Judge
from bertpre.pretrained import open_model
from bertpre.progress import Progress
from bertpre.read.content import DNA, PROTEINS, SMILES, content_of
from bertpre.read.corpus import Corpus
from bertpre.read.files import find_files
from bertpre.read.tables import Table
from bertpre.read.text import cut_up, split_sentences, text_key
from bertpre.run import Run
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.metrics import format_metrics, read_records
from bertpre.run.timer import Timer, now
from bertpre.runner import Placement, Runner, in_time
from bertpre.tasks import task_of
from bertpre.tasks.base import Labelled, Task
from bertpre.tasks.tfidf import MOST_SVM_LABELS, TEXTS_WANTED, WordVectors
from bertpre.tasks.whole_text import WholeTextTask, best_weights

log = logging.getLogger(__name__)


FORMAT_VERSION = 2
FIRST_STAGE_FRACTION = 0.4  # of --max_minutes
LENGTHS = ("num_train_steps", "num_train_epochs")  # the budgets that limit each stage on its own
_CLOSE = 0.03  # the lead in the score, past which the baseline has little to teach
_FAR_BEHIND = 0.07  # the baseline's lead, past which the probe has nothing to teach
_MOST_TEXTS, _TEXTS_PER_ROW, _MOST_LOGITS = 200_000, 100, 50_000_000
_MINUTES_WITHOUT_BUDGET, _EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 4, 1.5, 300, 10
_STEPS_FOR_A_LARGER_BATCH = 1000
_FEWEST_TO_PREFER, _MOST_ROWS_FOR_THE_PROBE = 50, 10_000  # rows that choose, and training rows
_FEWEST_FOR_VECTORS = 20_000  # texts
_FIX = "Delete the student folder, and run the same command."

Labeller = Callable[[Columns], np.ndarray]  # a teacher: from texts to their logits
# In characters. Each text gets one label, so many short ones teach more than a few long ones.
LONGEST_PIECE = 300
_LONGEST_WORD = 20  # on average; past it, a text has no spaces to crop at


class Lesson(NamedTuple):
    texts: Columns
    logits: np.ndarray  # [texts, labels]
    record: dict[str, Any]
    rivals: dict[str, np.ndarray]  # by name, the held-out logits of members that needed the corpus


def _teachable(data: TaskData) -> WholeTextTask:
    assert data.task.can_self_train
    return cast(WholeTextTask, data.task)


def _probes_lead(judge: Judge, probe: Checkpoint) -> float:
    return judge.lead_in_choosing(judge.scored(probe), judge.best_rival()[1])[0]


def needs_first_model(judge: Judge, data: TaskData, probe: Checkpoint) -> bool:
    """With a corpus to learn from, a student makes better use of the time than a first model would
    that no held-out rows could prefer to the probe, or that has few rows and a weak encoder."""
    if len(data.train.texts) > 1 or len(data.train) > _MOST_ROWS_FOR_THE_PROBE:
        return True
    if len(data.roles.choosing) < _FEWEST_TO_PREFER:
        return False
    return _probes_lead(judge, probe) > 0


def why_no_crops(train: Labelled) -> str:
    """A crop of prose is much like a row. One of a sequence moves its motifs, or is no molecule."""
    if (content := content_of(train.texts[0])) not in (DNA, PROTEINS, SMILES):
        return ""
    return f"There is no self-training, since crops of {content} are unlike the labelled rows."


def is_worthwhile(judge: Judge, data: TaskData, run: Run, best: Checkpoint) -> bool:
    if read_records(run.metrics)[-1]["epoch"] < 1:
        log.info("The first model has had less than an epoch, so there is no self-training.")
        return False
    ours, (name, theirs), metric = judge.scored(best), judge.best_rival(), data.task.headline
    lead, standard_error = judge.lead_in_choosing(ours, theirs)
    is_close = bool(lead - standard_error < _CLOSE)
    scores = (format_metrics({metric: judge.scores(x)[metric]}) for x in (ours, theirs))
    log.info(
        "Held out, the model has %s and %s %s: %s.", next(scores), name, next(scores),
        "the two now teach a student" if is_close else "there is no self-training",
    )  # fmt: skip
    return is_close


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
    asked: TaskConfig,
    judge: Judge,
    folds: FoldJudge | None,
    data: TaskData,
    encoder: Checkpoint,
    corpus: list[str],
) -> tuple[Labeller, np.ndarray, dict[str, Any], dict[str, np.ndarray]]:
    """The teacher, its held-out logits, its record, and `Lesson.rivals`.

    Each member adds half a point or more on some task: the weighted SVM and the probe on abstracts,
    naive Bayes and the word vectors on reviews.
    With `folds`, a first model that is better than the probe takes the probe's weight.
    """
    task, scored = _teachable(data), judge.scored(encoder)
    name = "the first model" if encoder.state.step else "the probe"
    members: list[Callable[[Columns], dict[str, np.ndarray]]] = [
        lambda x: {name: task.predict(judge.runner(encoder), x) / scored.task.temperature}
    ]
    heldout, rivals = {name: scored.predictions}, dict[str, np.ndarray]()
    by_fold = {name: folds.probe.logits} if folds else {}
    if asked.baseline:
        members.append(lambda x: judge.simple_models(Labelled(x, np.zeros(len(x[0])), [])))
        heldout |= judge.rivals
        by_fold |= folds.rivals if folds else {}
        if task.other_models():  # beside them, it adds nothing
            del heldout[task.baseline_name]
        if not encoder.state.step and _probes_lead(folds or judge, encoder) < -_FAR_BEHIND:
            del heldout[name], members[0]  # nor does this, and it is by far the slowest
    if len(corpus) >= _FEWEST_FOR_VECTORS and _may_learn_vectors(asked, task):
        log.info("Learning word vectors from --unlabeled_file, for the teacher.")
        vectors = WordVectors(corpus, data.encoding.tokenizer)
        linear = {"a linear model on word vectors": task.linear_model()}
        members.append(task.tfidf(data.train, vectors).fit(linear))
        heldout |= (rivals := members[-1](data.heldout.texts))
        if folds and data.whole:
            by_fold |= task.tfidf(data.whole, vectors).cross_validated(folds.probe.folds, linear)

    record, rows = dict[str, Any](members=list(heldout)), data.roles.choosing
    logits, targets = [x[rows] for x in heldout.values()], data.heldout.targets[rows]
    if folds and data.whole:
        logits, targets = [by_fold[x] for x in heldout], data.whole.targets
    weights = best_weights(logits, task.as_soft_targets(targets), task.link)
    weights = weights if weights.any() else np.ones_like(weights)
    by_name, record["weights"] = dict(zip(heldout, weights, strict=True)), weights.tolist()
    if folds:
        together = folds.calibrated(np.stack(logits, axis=-1) @ weights)
        record["cross_validated"] = folds.scores(together)[task.headline]

    def weighted(found: dict[str, np.ndarray]) -> np.ndarray:
        return np.sum([by_name.get(member, 0) * x for member, x in found.items()], axis=0)

    def teacher(texts: Columns) -> np.ndarray:
        return np.sum([weighted(x(texts)) for x in members], axis=0)

    return teacher, weighted(heldout), record, rivals


def _labelled(teacher: Labeller, texts: Columns, labels: int, deadline: float) -> np.ndarray:
    """[texts, labels] Of the first texts alone, if the time runs out."""

    def labelled(rows: range) -> np.ndarray:
        return teacher([column[rows.start : rows.stop] for column in texts])

    parts = in_time(labelled, total := len(texts[0]), deadline, "Labelling")
    if len(logits := np.concatenate([np.zeros((0, labels)), *parts])) < total:
        counts = f"{len(logits):,}", f"{total:,}"
        log.info("--max_minutes leaves the teacher time for %s of %s texts.", *counts)
    return logits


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
    resolved: Resolved[FinetuneConfig],
    data: TaskData,
    length: float,
    share: float = 1 - FIRST_STAGE_FRACTION,
) -> tuple[int, int]:
    """What that share of the budget allows, by arithmetic, which a busy machine does not change."""
    config, hardware = resolved.config, resolved.hardware
    step, rows = _students_step(resolved, data, length), len(data.train)
    minutes = hardware.training_minutes(config.training.budget.minutes, step)
    minutes = _MINUTES_WITHOUT_BUDGET if math.isinf(minutes) else minutes * share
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


def has_lesson(run: Run) -> bool:
    """From the first stage as that is now."""
    folder, last = run.student.labels, run.own_checkpoint("last")
    return folder.exists() and _record(folder)["first_sha256"] == last.weights_sha256


def write_lesson(
    run: Run,
    resolved: Resolved[FinetuneConfig],
    data: TaskData,
    judge: Judge,
    folds: FoldJudge | None,
    first: Checkpoint,
    length: float,
    timer: Timer,
) -> None:
    """`first` is the best model so far, and `length` a row's mean."""
    student, last, task = run.student, run.own_checkpoint("last"), data.task
    if student.checkpoints.steps():
        kept = storage.set_aside(student.path)
        log.warning("The first model has changed. Its student is kept as %s.", kept)
    config, asked = resolved.config, resolved.config.finetuning
    judge.heldout(first)  # the results need it, and its time is better known than guessed
    share = 1 - FIRST_STAGE_FRACTION * bool(last.state.step)
    count, batch_size = _texts_and_batch_size(resolved, data, length, share)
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
        teacher, logits, record, rivals = _ensemble(asked, judge, folds, data, first, corpus)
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
