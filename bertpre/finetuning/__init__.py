"""A fine-tuning run: a first model, perhaps a student of it, then results.json and the export."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from bertpre import export, migrate, stage, storage
from bertpre.adapt import (
    SAMPLED_TEXTS,
    continued_weights,
    cut,
    fitting_head,
    warn_if_split_badly,
    warn_if_too_large,
)
from bertpre.config import Budget, FinetuneConfig
from bertpre.config.costs import Costs
from bertpre.config.resolve import (
    FEWEST_EVALUATED,
    DataSize,
    Resolved,
    batch_tokens,
    resolve_finetuning,
)
from bertpre.dataset.sequences import USUAL_SHAPES, Buckets, Examples, TaskBatch, batches_by_length
from bertpre.errors import UserError
from bertpre.finetuning import self_training
from bertpre.finetuning.data import TaskData, read_data
from bertpre.finetuning.results import Judge
from bertpre.models.architecture import Shapes, Weights
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.plan import Plan
from bertpre.progress import collected_warnings
from bertpre.run import Outcome, Result, Run
from bertpre.run.checkpoints import Checkpoint, FinetuningManifest
from bertpre.run.forecast import Forecast
from bertpre.run.metrics import CHOOSING_LOSS, CHOOSING_SCORE, SAMPLED_ROWS, read_records
from bertpre.runner import Forward, Runner
from bertpre.tasks import task_of
from bertpre.tasks.base import Metrics
from bertpre.train.devices import Devices
from bertpre.train.optimizers import Tensors
from bertpre.train.step import Objective
from bertpre.vocab.files import save_vocabulary, vocabulary_hash

log = logging.getLogger(__name__)

_START = "model.safetensors"
_ROWS_FOR_THE_LOSS, _ROWS_AT_ONCE = 128, 32
_USUAL_SUSPECTS, _BASELINE_TOKENS_A_SECOND = 200, 1e5  # for estimates
_SEARCHED_TOKENS_A_SECOND, _MOST_SEARCHING = 6e4, 0.05  # for wrong labels; of the budget
_MOST_COMPILING = 0.2  # of the minutes for training
_MOST_LOGGED_LABELS = 100  # past it, a confusion matrix would swell every checkpoint


class TaskObjective(Objective):
    """Presents any labelled task to the trainer."""

    metrics = ("loss",)

    def __init__(
        self,
        resolved: Resolved[FinetuneConfig],
        devices: Devices,
        data: TaskData,
        examples: Examples,
        sampled_rows: int | None = None,
    ) -> None:
        """Evaluations read all the held-out rows, or else `sampled_rows` of them."""
        data = data.sampled(sampled_rows) if sampled_rows else data
        self._said_of_sample = {SAMPLED_ROWS: sampled_rows} if sampled_rows else {}
        task, model, config = data.task, resolved.model, resolved.config.training
        self._task, self._model, self._data, self._examples = task, model, data, examples
        self.loss_weights, self.score_name = {"loss": 1.0}, task.score_name
        self.higher_is_better, self.couples_examples = task.higher_is_better, task.couples_examples
        self.has_heldout = not data.roles.are_trained_on
        usual = resolved.step._replace(length=examples.tokens(math.ceil(examples.sizes.mean())))
        hardware = resolved.hardware
        minutes = hardware.training_minutes(resolved.budget.minutes, usual)
        # A shape must repay its compiling within an epoch, or within the minutes if they are less.
        epochs = minutes * hardware.steps_per_minute(usual) * usual.batch_size / len(examples)
        affordable = _MOST_COMPILING * 60 * minutes / hardware.costs(usual, 0).compiling
        shape_cost = hardware.shape_cost(usual) / min(1.0, epochs)
        shape_cost = math.inf if affordable < USUAL_SHAPES else shape_cost
        self._buckets = Buckets(
            examples.sizes, config.train_batch_size, config.random_seed, shape_cost,
            int(min(USUAL_SHAPES, affordable)),
        )  # fmt: skip
        self.steps_in_epoch = self._buckets.steps_in_epoch
        self._on_gpu = on_gpu = bool(devices.gpus)
        # A GPU pads cheaply, and a few minutes cannot repay more compiling.
        trimmed = {} if on_gpu or affordable < 2 * USUAL_SHAPES else self._buckets.trimmed_sizes()
        self._trimmed = {examples.shape(k): [*map(examples.shape, v)] for k, v in trimmed.items()}

        # transformers' classes may have a pooler that they never read.
        shapes = model.encoder_shapes() | model.pooler_shapes() | task.head.shapes(model)
        with devices.strategy.scope():
            self.network = Network(shapes, devices.precision, resolved.step.recompute)
            self.network.choose_rows(model.token_table, examples.sequences.used_ids())
        forward = Forward.of(self.network, lambda ops, x: task.head(ops, model, x), model, on_gpu)
        self._forward = forward
        self._runner = Runner(lambda *_: forward, data.encoding, config.eval_batch_size)

    def batch(self, step: int, first: int, count: int) -> TaskBatch:
        indexes, size = self._buckets(step)
        return self._examples.batch(indexes[first : first + count], size)

    def with_least_padding(self, function: Callable[[Any], Any], micro_batch: TaskBatch) -> Any:
        """So that one long text does not pad all the others of its step."""
        whole = tuple(micro_batch.token_ids.shape[1:])
        if not (shapes := self._trimmed.get(whole)):
            return function(micro_batch)

        def trimmed(count: int, length: int) -> Any:
            targets = micro_batch.targets
            targets = targets[:, :length] if self._examples.by_token else targets
            return function(
                TaskBatch._make([*(x[:, :count, :length] for x in micro_batch[:4]), targets])
            )

        real = tf.cast(tf.reduce_any(micro_batch.sequence_ids > 0, axis=0), tf.int32)
        needed = tf.stack([tf.reduce_sum(real[:, 0]), tf.reduce_max(tf.reduce_sum(real, axis=1))])
        too_small = tf.cast(tf.reduce_any(needed > tf.constant(shapes), axis=1), tf.int32)
        branches = [functools.partial(trimmed, *shape) for shape in [*shapes, whole]]
        return tf.switch_case(tf.reduce_sum(too_small), branches)

    def outputs(self, batch: TaskBatch, key: Key) -> tf.Tensor:
        ops = TensorFlowOps(self.network, key)
        return self._task.outputs(ops, self._model, batch, self._examples.texts)

    def losses(self, outputs: tf.Tensor, batch: TaskBatch) -> tf.Tensor:
        """[batch]"""
        return self._task.loss(outputs, batch.targets) * _are_real(batch)

    def sums(self, batch: TaskBatch, key: Key, step: tf.Tensor) -> Tensors:
        return {"loss": tf.reduce_sum(self.losses(self.outputs(batch, key), batch))}

    def counts(self, batch: TaskBatch) -> Tensors:
        return {"loss": tf.reduce_sum(_are_real(batch) * self._task.example_weights(batch.targets))}

    def warm_up(self) -> None:
        # Straight to the network: a task counts and reports the texts that it predicts for.
        sequences = self._examples.sequences
        self._forward.run(sequences.inputs(np.arange(1), int(sequences.lengths[0])))

    def evaluate(self) -> dict[str, Any]:
        task, heldout, roles = self._task, self._data.heldout, self._data.roles
        predictions = task.predict_labelled(self._runner, heldout)
        scored, choosing = ((predictions[x], heldout.targets[x]) for x in roles[:2])
        metrics = task.metrics(*scored)
        metrics.pop("calibration_error", None)  # only the calibrated model's matters
        metrics.pop("confusion_cells", None)
        if len(task.labels) > _MOST_LOGGED_LABELS:
            metrics.pop("confusion_matrix", None)
        loss, choosing_loss = task.heldout_loss(*scored), task.heldout_loss(*choosing)
        if loss is None:
            loss = choosing_loss = self._loss_of_a_sample()
        score = task.metrics(*choosing)[task.score_name]
        metrics |= self._said_of_sample
        return {"loss": loss, **metrics, CHOOSING_SCORE: score, CHOOSING_LOSS: choosing_loss}

    @functools.cached_property
    def _sample(self) -> Examples:
        rows = self._data.roles.choosing
        some = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_THE_LOSS), dtype=int)
        return self._task.examples(self._data.heldout.take(rows[some]), self._data.encoding)

    def _loss_of_a_sample(self) -> float:
        examples, ops, total = self._sample, TensorFlowOps(self.network), np.zeros(2)
        sizes, tokens = examples.sizes, batch_tokens(self._on_gpu)

        def rows_at(size: Any) -> Any:
            return np.clip(tokens // size, 1, _ROWS_AT_ONCE)

        def batch_of(rows: np.ndarray) -> TaskBatch:
            return examples.batch(rows, int(sizes[rows].max()))

        # A loss that compares examples depends on their number, so only its outputs are split.
        at_once = (lambda _: _ROWS_AT_ONCE) if self.couples_examples else rows_at
        for rows in batches_by_length(np.arange(len(examples)), sizes, at_once):
            parts, batch = map(batch_of, batches_by_length(rows, sizes, rows_at)), batch_of(rows)
            found = [self._task.outputs(ops, self._model, x, examples.texts) for x in parts]
            outputs = tf.concat(found, axis=0)
            total += [tf.reduce_sum(self.losses(outputs, batch)), self.counts(batch)["loss"]]
        return float(total[0] / max(total[1], 1))


def _are_real(batch: TaskBatch) -> tf.Tensor:
    """[batch] 0 for an empty example, which fills a batch up."""
    return tf.cast(batch.sequence_ids[:, 0, 0], tf.float32)


def finetune(plan: Plan[FinetuneConfig]) -> Result:
    """Each stage is skipped if it is done.

    Every worker trains. The chief alone decides, labels and scores, and the others wait.
    """
    run = plan.run
    with stage.on_devices(plan) as devices:
        with collected_warnings() as warnings:
            job = _Job(plan, devices, keeps_copies=devices.is_chief)
            job.forecast().warn_if_short()
        self_trains = job.may_self_train
        if self_trains and not job.is_teaching():
            job.train_first_model(self_training.FIRST_STAGE_FRACTION, "First model")
            self_trains = bool(devices.from_chief(devices.is_chief and job.wants_student()))
        if self_trains:
            job.train_student()
        elif job.can_go_on():
            job.train_first_model(1.0, "Training")  # it has all of the time

        if not devices.is_chief:
            best = run.own_checkpoint().state
            return Result(run.path, None, best.step, best.evaluation)
        if job.has_trained or not (results := run.current_results()):
            results = job.write_results(self_trains, warnings)
        else:
            stage.say_finished(run.own_checkpoint("last").state)
        stage.complete_folder(run, job.resolved.config)
        return Result(run.path, export.when_done(run), run.checkpoint().state.step, results)


def forecast(plan: Plan[FinetuneConfig], devices: Devices) -> Forecast:
    """For a dry run, which writes nothing."""
    return _Job(plan, devices, keeps_copies=False).forecast()


class _Job:
    """The stages, and what they share."""

    def __init__(self, plan: Plan[FinetuneConfig], devices: Devices, keeps_copies: bool) -> None:
        assert plan.start  # the base model or, for a run that resumes, its own checkpoint
        self._run, self._devices, self._start = plan.run, devices, plan.start
        self._data = data = read_data(plan, plan.start, keeps_copies)
        self._timer = plan.timer
        task, self.has_trained = data.task, False
        self._examples = task.examples(data.first_stage, data.encoding)

        # What the files showed is stored with the settings, so a resumed run need not guess.
        shown = {"task": task.spec.task, "loss": task.loss_name, **task.column_settings()}
        config = plan.config.with_derived(
            {k: v for k, v in shown.items() if k not in plan.asked.given()}
        )
        sizes = self._examples.sizes
        usual, longest = (self._examples.tokens(math.ceil(x)) for x in (sizes.mean(), sizes.max()))
        size = DataSize(len(plan.start.tokenizer), len(sizes) * usual, len(sizes), longest)
        facts = plan.facts(stage.with_time_gone(plan, devices, devices.hardware()))
        self.resolved = resolve_finetuning(config, size, task.recipe(plan.start), facts)
        self._judge = Judge(self.resolved, data)
        self._usual_step, self._tokens = self.resolved.step._replace(length=usual), size.tokens
        searching = self.resolved.hardware.slowdown * size.tokens / _SEARCHED_TOKENS_A_SECOND
        self._judge.cross_validates &= searching <= _MOST_SEARCHING * plan.timer.budget
        tokens = self._examples.sequences.lengths.sum()
        characters = task.characters(dataclasses.replace(data.first_stage, shared=None))
        self._row_tokens = tokens / len(self._examples)
        self._heldout_tokens = max(1.0, tokens * task.characters(data.heldout) / max(1, characters))

        earlier = Outcome.read(plan.run.outcome_file)
        self.may_self_train = data.may_self_train and (not earlier or earlier.self_trains)
        is_asked_for = config.finetuning.self_training or config.finetuning.unlabeled_file
        if self.may_self_train and not (is_asked_for or plan.resumes or self._has_time_for_two()):
            log.info("--max_minutes leaves no time for self-training.")
            self.may_self_train = False
            one_stage = self.resolved.config.with_derived({"self_training": False})
            self.resolved = dataclasses.replace(self.resolved, config=one_stage)
        if config.finetuning.unlabeled_file and not self.may_self_train:
            log.warning(
                "This run has one stage, so --unlabeled_file is not read. See --self_training."
            )
        self._head: Weights = {}
        if not plan.resumes:
            model, theirs = self.resolved.model, task_of(plan.start)
            own = task.head.shapes(model).keys() - (model.encoder_shapes() | model.pooler_shapes())
            self._head = fitting_head(
                plan.start, theirs.spec if theirs else None, task.spec, own, task.target_scale
            )
            if self._head:
                task.spec.options["kept_head"] = True
            self._check_before_training()
        devices.keep(self.resolved.replicas)
        self._timer.costs = self._costs(self._sampled_rows(plan.run.checkpoints.newest_record()))

    def _has_time_for_two(self) -> bool:
        """A first model needs an epoch to teach from. Half will do here, as this is an estimate."""
        hardware, step = self.resolved.hardware, self._usual_step
        minutes = hardware.training_minutes(self.resolved.budget.minutes, step)
        steps = self_training.FIRST_STAGE_FRACTION * minutes * hardware.steps_per_minute(step)
        return steps / hardware.slowdown * step.batch_size >= len(self._examples) / 2

    @functools.cached_property
    def _affordable_rows(self) -> int | None:
        """That an evaluation has time to read. None without --max_minutes."""
        tokens = self.resolved.hardware.evaluation_tokens(self._timer.budget / 60, self._usual_step)
        rows = len(self._data.heldout) * tokens / self._heldout_tokens
        return max(FEWEST_EVALUATED, int(rows)) if self._timer.is_limited else None

    def _sampled_rows(self, checkpoint: Checkpoint | None) -> int | None:
        """A run that resumes keeps its own, so that its evaluations can be compared."""
        if checkpoint:
            return checkpoint.state.evaluation.get(SAMPLED_ROWS)
        heldout, rows = self._data.heldout, self._affordable_rows
        if not rows or rows >= len(heldout) or heldout.shared:  # a search reads every document
            return None
        return min(rows, len(self._data.roles.choosing))

    def _costs(self, sampled_rows: int | None) -> Costs:
        rows = len(self._data.heldout)
        share = (sampled_rows or rows) / rows
        costs = self.resolved.hardware.costs(self._usual_step, share * self._heldout_tokens)
        # The scores are in float32, and so is a look at the training rows that may be mislabelled.
        slower = 1 if self._devices.precision == "float32" else 2
        suspects = min(_USUAL_SUSPECTS, self._affordable_rows or _USUAL_SUSPECTS)
        costs.scoring = slower * (1 + suspects / rows) / share
        return costs

    def forecast(self) -> Forecast:
        newest, data, student = self._run.checkpoints.newest_record(), self._data, 0.0
        costs = self._timer.costs
        has_baseline = self.resolved.config.finetuning.baseline
        found = Forecast(
            self.resolved, self._usual_step, self._tokens, False, costs, self._timer,
            has_baseline * self._tokens / _BASELINE_TOKENS_A_SECOND, newest,
        )  # fmt: skip
        if self.may_self_train:
            student = self_training.student_seconds(self.resolved, data, self._row_tokens)
            spare = self._timer.budget - found.training_seconds - found.other_seconds
            student = max(0.0, min(student + costs.fixed, spare))
        return found._replace(student_seconds=student)

    def _check_before_training(self) -> None:
        """What only a later stage reads is better refused now."""
        start, data, resolved = self._start, self._data, self.resolved
        asked, budget = resolved.config.finetuning, resolved.config.training.budget
        if asked.teacher:
            self_training.open_teacher(asked.teacher, data.task, self._judge.placement)
        if asked.unlabeled_file and self.may_self_train:
            corpus = self_training.Unlabelled(asked.unlabeled_file, data.task.spec.text_columns)
            next(corpus.passages(), None)
        rows = range(0, len(data.train), math.ceil(len(data.train) / SAMPLED_TEXTS))
        texts = [" ".join(column[row] for column in data.train.texts) for row in rows]
        warn_if_split_badly(start, texts, is_finetuning=True)
        step = self._usual_step
        steps_in_epoch = math.ceil(len(self._examples) / step.batch_size)
        warn_if_too_large(start.name, step, budget, steps_in_epoch, resolved.hardware)

    def is_teaching(self) -> bool:
        """More minutes go to a student that has begun. More steps or epochs start it afresh."""
        has_length = self.resolved.config.given().keys() & self_training.LENGTHS
        has_student = (outcome := self._run.outcome) and outcome.self_trains
        return bool(self._devices.from_chief(bool(has_student and not has_length)))

    def can_go_on(self) -> bool:
        """Not if a first model has had its minutes, and the rest are too few to compile again."""
        newest, timer = self._run.checkpoints.newest_record(), self._timer
        is_over = False
        if newest and newest.state.minutes_used_up:
            is_same = Budget.of(newest.manifest.settings) == self.resolved.config.training.budget
            is_late = timer.spare < 2 * timer.costs.compiling
            is_over = is_same and (is_late or bool(self._run.current_results()))
        return not self._devices.from_chief(is_over)

    def train_first_model(self, share_of_minutes: float, label: str) -> None:
        def initial_weights(shapes: Shapes) -> Weights:
            task, model = self._data.task, resolved.model
            seed = resolved.config.training.random_seed
            # A new head learns to read the first layers.
            spreads = bool(self._head) or not task.has_new_head
            start = cut(self._start, model.num_hidden_layers, spreads)
            unread = shapes.keys() - task.head.shapes(model).keys()
            weights = continued_weights(
                start, model, shapes, start.tokenizer, seed, unread, self._head
            )
            if self.may_self_train and self._devices.is_chief:
                with storage.new_folder(self._run.start) as folder:
                    safetensors.numpy.save_file(weights, folder / _START)
            return weights

        resolved = dataclasses.replace(self.resolved, share_of_minutes=share_of_minutes)
        self._train(self._run, resolved, self._examples, initial_weights, label)

    def wants_student(self) -> bool:
        run, asked = self._run, self.resolved.config.finetuning
        if outcome := run.outcome:
            return outcome.self_trains
        is_asked_for = bool(asked.self_training or asked.unlabeled_file)
        self_trains = is_asked_for or self_training.is_worthwhile(self._judge, self._data, run)
        Outcome(run.own_checkpoint("last").weights_sha256, self_trains).write(run.outcome_file)
        if not self_trains:
            storage.remove_folder(run.start)
        return self_trains

    def train_student(self) -> None:
        run, data = self._run, self._data
        if self._devices.is_chief:
            self_training.write_lesson(
                run, self.resolved, data, self._judge, self._row_tokens, self._timer
            )
        self._devices.wait_for_all()
        lesson = self_training.read_lesson(run.student.labels)
        examples = self_training.student_examples(lesson, data)
        resolved = self_training.resolve_student(self.resolved, lesson, examples)
        self._train(run.student, resolved, examples, self._kept_weights, "Student")

    def _kept_weights(self, shapes: Shapes) -> Weights:
        try:
            return safetensors.numpy.load_file(self._run.start / _START)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{self._run.start / _START}, which the student starts from, cannot be read "
                f"({error}). Restore it, or use a new --output_dir."
            ) from None

    def _train(
        self,
        run: Run,
        resolved: Resolved[FinetuneConfig],
        examples: Examples,
        initial_weights: Callable[[Shapes], Weights],
        label: str,
    ) -> None:
        data, devices, config = self._data, self._devices, resolved.config
        checkpoint = stage.checkpoint_to_resume(run, devices)
        steps_in_epoch = math.ceil(len(examples) / config.training.train_batch_size)
        if stage.is_finished(checkpoint, resolved, steps_in_epoch):
            return
        if devices.is_chief and not checkpoint and run is self._run:
            save_vocabulary(run.vocab, self._start.tokenizer, {"model": config.finetuning.model})
        devices.wait_for_all()
        manifest = FinetuningManifest(
            settings=config.as_dict(),
            model=resolved.model,
            max_length=config.finetuning.max_seq_length,
            vocabulary=vocabulary_hash(run.vocab),
            tables=data.hashes,
            task_head=data.task.spec,
            target_scale=data.task.target_scale,
            has_early_split=data.has_early_split,
        )
        if checkpoint and checkpoint.more_token_rows:
            parts = [data.train] if config.finetuning.eval_file else [data.train, data.heldout]
            texts = [text for part in parts for column in part.texts for text in column]
            trained = examples.sequences.used_ids()
            in_file = np.union1d(data.encoding.encode(texts).ids, trained)
            rows = migrate.token_rows(checkpoint.more_token_rows, trained, in_file)
            checkpoint = dataclasses.replace(checkpoint, token_rows=rows)

        # The second stage has the first one's rows, and so what that has measured still holds.
        rows = self._sampled_rows(self._run.checkpoints.newest_record())
        if rows:
            log.info(
                "To fit --max_minutes, evaluations read %s of the held-out rows. The final scores "
                "are of all %s.", f"{rows:,}", f"{len(data.heldout):,}",
            )  # fmt: skip
        if self._timer.is_limited and devices.is_chief:
            self._judge.work_ahead()
        objective = TaskObjective(resolved, devices, data, examples, rows)
        start = checkpoint or functools.partial(initial_weights, objective.network.shapes)
        stage.train(objective, resolved, devices, run, manifest, start, self._timer, label)
        self.has_trained = True

    def write_results(self, self_trains: bool, warnings: list[str]) -> Metrics:
        """Chooses the model, calibrates and scores it, and writes results.json."""
        run, data, judge = self._run, self._data, self._judge
        best, rows, is_student = run.own_checkpoint(), len(data.first_stage), False
        scored, more = judge.scored(best), dict[str, Any](warnings=warnings)
        rivals = dict[str, np.ndarray]()
        if self_trains:
            last = run.student.own_checkpoint("last")
            lesson = self_training.read_lesson(run.student.labels)
            student, rivals = judge.scored(last), lesson.rivals
            is_student = self_training.prefers_student(judge, data, scored, student)
            more["self_training"] = {
                "exported": "student" if is_student else "first",
                "first": {"step": best.state.step, **judge.scores(scored)},
                "teacher": lesson.record["teacher"],
                "student": {"step": last.state.step, **judge.scores(student)},
                "texts": lesson.record["texts"],
            }
            if is_student:
                best, scored, rows = last, student, len(data.train)
        if data.task.spec.options.get("kept_head") or not data.task.has_new_head:  # step 0 counts
            first = next((x for x in read_records(run.metrics) if x["split"] == "eval"), {})
            score = None if SAMPLED_ROWS in first else first.get(data.task.headline)
            more["starting_model"] = {data.task.headline: score}
        results = judge.results(best, scored, rows, rivals, self._affordable_rows) | more
        outcome = Outcome(
            run.own_checkpoint("last").weights_sha256, self_trains, is_student, best.weights_sha256,
            scored.task.temperature, scored.task.spec.options.get("thresholds", []),
        )  # fmt: skip
        run.write_results(results, outcome)
        return results
