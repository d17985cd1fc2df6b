"""A fine-tuning run: a probe, a first model, perhaps a student, then the results and the export."""

import dataclasses
import logging
import math
from collections.abc import Callable

import numpy as np
import safetensors.numpy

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
from bertpre.config.resolve import DataSize, Resolved, resolve_finetuning
from bertpre.dataset.sequences import Examples
from bertpre.errors import UserError
from bertpre.finetuning import self_training
from bertpre.finetuning.data import read_data
from bertpre.finetuning.objective import TaskObjective, trained_shapes
from bertpre.finetuning.outcome import write_results
from bertpre.finetuning.results import Judge
from bertpre.finetuning.start import Prober, save_start
from bertpre.finetuning.timing import Timing
from bertpre.models.architecture import Weights
from bertpre.plan import Plan
from bertpre.progress import collected_warnings
from bertpre.run import Outcome, Result, Run
from bertpre.run.checkpoints import POOLED_BY, Checkpoint, FinetuningManifest
from bertpre.run.forecast import Forecast
from bertpre.run.metrics import counted
from bertpre.run.trackers import report_results
from bertpre.tasks import task_of
from bertpre.tasks.base import Metrics
from bertpre.tasks.probe import to_train_from
from bertpre.train.devices import Devices
from bertpre.vocab.files import save_vocabulary, vocabulary_hash

log = logging.getLogger(__name__)


def finetune(plan: Plan[FinetuneConfig]) -> Result:
    """Each stage is skipped if it is done.

    Every worker trains. The chief alone probes, decides, labels and scores, and the others wait.
    """
    run = plan.run
    with stage.on_devices(plan) as devices:
        with collected_warnings() as warnings:
            job = _Job(plan, devices, keeps_copies=devices.is_chief)
            job.forecast().warn_if_short()
        job.begin()
        self_trains = job.trains and job.may_self_train
        if self_trains and not job.is_teaching():
            if job.needs_first_model():
                job.train_first_model(self_training.FIRST_STAGE_FRACTION, "First model")
            self_trains = bool(devices.from_chief(devices.is_chief and job.wants_student()))
        if self_trains:
            job.train_student()
        elif job.trains and job.can_go_on():
            job.train_first_model(1.0, "Training")  # it has all of the time

        if not devices.is_chief:
            best = run.own_checkpoint().state
            return Result(run.path, None, best.step, best.evaluation)
        if job.has_trained or not (results := run.current_results()):
            results = job.write_results(self_trains, warnings)
            report_results(run, job.resolved.config.as_dict(), results, plan.timer)
        elif job.resolved.config.finetuning.freeze_encoder:
            log.info("This run is finished. To train the encoder too, use a new --output_dir.")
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
        self._timer, self._resumes = plan.timer, plan.resumes
        task, self.has_trained = data.task, False
        self._examples = task.examples(data.first_stage, data.encoding)

        # What the files showed is stored with the settings, so a resumed run need not guess.
        shown = {"task": task.spec.task, "loss": task.loss_name, **task.column_settings()}
        config = plan.config.with_derived(
            {k: v for k, v in shown.items() if k not in plan.asked.given()}
        )
        sizes, asked = self._examples.sizes, config.finetuning
        usual, longest = (self._examples.tokens(math.ceil(x)) for x in (sizes.mean(), sizes.max()))
        size = DataSize(len(plan.start.tokenizer), len(sizes) * usual, len(sizes), longest)
        facts = plan.facts(stage.with_time_gone(plan, devices, devices.hardware()))
        self.resolved = resolve_finetuning(config, size, task.recipe(plan.start), facts)
        self._timing = Timing(self.resolved, data, self._examples, plan.timer)
        self._judge = Judge(self.resolved, data)
        self._judge.searches &= self._timing.can_search
        self._prober = Prober(self.resolved, data, self._judge)

        self._head = {} if plan.resumes or asked.freeze_encoder else self._trained_head()
        self._probe_rows = (
            plan.trained.probe_rows if isinstance(plan.trained, FinetuningManifest) else 0
        )
        self._probes = not (plan.resumes or self._head) and bool(
            task.probe_head(self.resolved.model)
        )
        if asked.freeze_encoder and not (self._probes or self._probe_rows):
            raise UserError(
                "--freeze_encoder is for a new run of classification, regression or tagging, with "
                "the linear head and up to 1,000 labels. Leave it out."
            )
        if asked.freeze_encoder and asked.self_training:
            raise UserError(
                "--freeze_encoder trains no student. Leave out --self_training and --teacher."
            )
        self.trains = self._will_train()
        self.may_self_train = self._may_self_train()
        if not plan.resumes:
            self._check_before_training()
        devices.keep(self.resolved.replicas)
        self._timer.costs = self._timing.costs(plan.run.checkpoints.newest_record(), self.trains)

    def _trained_head(self) -> Weights:
        """That of the starting model, if it fits the task."""
        task, model, theirs = self._data.task, self.resolved.model, task_of(self._start)
        own = task.head.shapes(model).keys() - (model.encoder_shapes() | model.pooler_shapes())
        spec = theirs.spec if theirs else None
        head = fitting_head(self._start, spec, task.spec, own, task.target_scale)
        if head and spec:
            task.spec.options["kept_head"] = True
            if pooling := spec.options.get(POOLED_BY):
                task.use_pooling(pooling)
        return head

    def _start_seconds(self, trains: bool) -> float:
        """That step 0 will still take."""
        return (
            self._timing.start_seconds(self._probes, trains) if self._probes or self._head else 0.0
        )

    def _will_train(self) -> bool:
        """Not if step 0 is a model already, and there is time for only a few steps beyond it."""
        if self.resolved.config.finetuning.freeze_encoder:
            return False
        run, timing, budget = self._run, self._timing, self.resolved.config.training.budget
        is_worthwhile, newest = True, run.checkpoints.newest_record()
        has_student = (outcome := run.outcome) and outcome.self_trains
        if not self._resumes and (self._probes or self._head):
            is_worthwhile = timing.is_worth_training(
                self._start_seconds(True) + timing.baseline_seconds
            )
        elif newest and not newest.state.step and self._has_start and not has_student:
            is_done = run.current_results() and Budget.of(newest.manifest.settings) == budget
            is_worthwhile = not is_done and timing.is_worth_training()
        return bool(self._devices.from_chief(is_worthwhile))

    @property
    def _has_start(self) -> bool:
        """Whether step 0 could be the model."""
        return bool(
            self._probes or self._probe_rows or self._data.task.spec.options.get("kept_head")
        )

    def _may_self_train(self) -> bool:
        config, earlier = self.resolved.config, Outcome.read(self._run.outcome_file)
        may = self._data.may_self_train and (not earlier or earlier.self_trains)
        is_asked_for = config.finetuning.self_training or config.finetuning.unlabeled_file
        is_open = may and self.trains and not (is_asked_for or self._resumes)
        why_not = self_training.why_no_crops(self._data.train) if is_open else ""
        if is_open and not self._timing.has_time_for_two:
            why_not = "--max_minutes leaves no time for self-training."
        if why_not:
            log.info("%s", why_not)
            one_stage = config.with_derived({"self_training": False})
            may, self.resolved = False, dataclasses.replace(self.resolved, config=one_stage)
        if config.finetuning.unlabeled_file and not (may and self.trains):
            log.warning(
                "This run has no student, so --unlabeled_file is not read. See --self_training."
            )
        return may

    def forecast(self) -> Forecast:
        newest, seconds = self._run.checkpoints.newest_record(), self._start_seconds(self.trains)
        return self._timing.forecast(
            self.resolved, newest, seconds, self.trains, self.may_self_train
        )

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
        timing = self._timing
        if not asked.freeze_encoder:
            warn_if_too_large(
                start.name, timing.step, budget, timing.steps_in_epoch, resolved.hardware
            )

    def _initial_weights(self) -> Weights:
        task, model = self._data.task, self.resolved.model
        shapes, seed = trained_shapes(task, model), self.resolved.config.training.random_seed
        # A new head learns to read the first layers.
        start = cut(self._start, model.num_hidden_layers, bool(self._head) or not task.has_new_head)
        reader = (self._probes and task.probe_head(model)) or task.head
        unread = shapes.keys() - reader.shapes(model).keys()
        own = self._head | task.initial_weights(start, self._examples, seed)
        return continued_weights(start, model, shapes, start.tokenizer, seed, unread, own)

    def _manifest(self, resolved: Resolved[FinetuneConfig]) -> FinetuningManifest:
        data, config = self._data, resolved.config
        return FinetuningManifest(
            settings=config.as_dict(),
            model=resolved.model,
            max_length=config.finetuning.max_seq_length,
            vocabulary=vocabulary_hash(self._run.vocab),
            precision=self._devices.precision,
            tables=data.hashes,
            task_head=data.task.spec,
            target_scale=data.task.target_scale,
            has_early_split=data.has_early_split,
            probe_rows=self._probe_rows,
        )

    def begin(self) -> None:
        """Saves the vocabulary; and step 0, if it could be the model or a student's start."""
        run, devices, config = self._run, self._devices, self.resolved.config
        if devices.is_chief and self._timer.is_limited and not run.current_results():
            self._judge.work_ahead()
        has_step_0 = not self._resumes and (self._has_start or self.may_self_train)
        if devices.is_chief and not self._resumes:
            save_vocabulary(run.vocab, self._start.tokenizer, {"model": config.finetuning.model})
        if devices.is_chief and has_step_0:
            weights, timing, loss = self._initial_weights(), self._timing, None
            if self._probes:
                limits = timing.probe_rows(self.trains), *timing.probe_deadline(self.trains)
                head, self._probe_rows, loss = self._prober.fit(weights, *limits)
                weights |= head
            storage.write_file(run.config, config.to_toml())
            judge = self._judge if self._has_start else None
            save_start(
                run, self._manifest(self.resolved), weights, self._data, judge, loss, self._timer
            )
        devices.wait_for_all()
        if has_step_0 and isinstance(manifest := run.manifest, FinetuningManifest):
            self._data.task.spec.options.update(manifest.task_head.options)  # the chief's pooling
            self._probe_rows, self._resumes = manifest.probe_rows, True
            self.trains = self.trains and self._will_train()  # now by the clock
        if not self.trains and not config.finetuning.freeze_encoder and not run.current_results():
            log.info(
                "--max_minutes=%g leaves time for about %s, too few to improve on the %s, which "
                "is kept. To train, give more minutes, or --num_train_steps.",
                config.training.max_minutes, counted(int(self._timing.possible_steps()), "step"),
                "probe" if self._probe_rows else "trained head",
            )  # fmt: skip

    def needs_first_model(self) -> bool:
        """Otherwise the probe teaches in its place."""
        run, config = self._run, self.resolved.config
        asked, is_needed = config.finetuning, True
        has_corpus = asked.unlabeled_file and asked.baseline and not asked.teacher
        is_open = self._probe_rows and not config.given().keys() & self_training.LENGTHS
        if self._devices.is_chief and has_corpus and is_open and run.checkpoints.steps() == [0]:
            is_needed = self_training.needs_first_model(
                self._judge, self._data, run.own_checkpoint()
            )
        if not is_needed:
            log.info("The probe and the simple models teach, so the student has all of the time.")
        return bool(self._devices.from_chief(is_needed))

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
        resolved = dataclasses.replace(self.resolved, share_of_minutes=share_of_minutes)
        self._train(self._run, resolved, self._examples, self._initial_weights, label)

    def _best_so_far(self) -> Checkpoint:
        """Of the first stage."""
        start = (
            self._run.own_checkpoint("0")
            if self._has_start and 0 in self._run.checkpoints.steps()
            else None
        )
        return self._judge.first_or_start(self._run.own_checkpoint(), start)

    def wants_student(self) -> bool:
        run, asked = self._run, self.resolved.config.finetuning
        if outcome := run.outcome:
            return outcome.self_trains
        is_asked_for = bool(asked.self_training or asked.unlabeled_file)
        self_trains = is_asked_for or self_training.is_worthwhile(
            self._judge, self._data, run, self._best_so_far()
        )
        Outcome(run.own_checkpoint("last").weights_sha256, self_trains).write(run.outcome_file)
        return self_trains

    def train_student(self) -> None:
        run, data = self._run, self._data
        if self._devices.is_chief and not self_training.has_lesson(run):
            self_training.write_lesson(
                run, self.resolved, data, self._judge, self._prober.folds(run), self._best_so_far(),
                self._timing.row_tokens, self._timer,
            )  # fmt: skip
        self._devices.wait_for_all()
        lesson = self_training.read_lesson(run.student.labels)
        examples = self_training.student_examples(lesson, data)
        resolved = self_training.resolve_student(self.resolved, lesson, examples)
        if not self.resolved.config.given().keys() & self_training.LENGTHS:
            self._timer.least_training = 0.0  # there is a model already, so it need not end late
        self._train(run.student, resolved, examples, self._students_weights, "Student")

    def _students_weights(self) -> Weights:
        if not self._run.start.exists():
            return self._run.own_checkpoint("0").weights()
        try:
            return safetensors.numpy.load_file(path := self._run.start / "model.safetensors")
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{path}, which the student starts from, cannot be read ({error}). Restore it, or "
                "use a new --output_dir."
            ) from None

    def _train(
        self,
        run: Run,
        resolved: Resolved[FinetuneConfig],
        examples: Examples,
        initial_weights: Callable[[], Weights],
        label: str,
    ) -> None:
        data, devices, config = self._data, self._devices, resolved.config
        checkpoint = stage.checkpoint_to_resume(run, devices)
        steps_in_epoch = math.ceil(len(examples) / config.training.train_batch_size)
        if stage.is_finished(checkpoint, resolved, steps_in_epoch):
            return
        if checkpoint and not checkpoint.state.step:  # it has no optimizer state
            initial_weights, checkpoint = checkpoint.weights, None
        if checkpoint and checkpoint.more_token_rows:
            parts = [data.train] if config.finetuning.eval_file else [data.train, data.heldout]
            texts = [text for part in parts for column in part.texts for text in column]
            trained = examples.sequences.used_ids()
            in_file = np.union1d(data.encoding.encode(texts).ids, trained)
            rows = migrate.token_rows(checkpoint.more_token_rows, trained, in_file)
            checkpoint = dataclasses.replace(checkpoint, token_rows=rows)

        # The second stage has the first one's rows, and so what that has measured still holds.
        earlier = checkpoint or self._run.checkpoints.newest_record()
        if rows := self._timing.sampled_rows(earlier):
            log.info(
                "To fit --max_minutes, evaluations read %s of the held-out rows. The final scores "
                "are of all %s.", f"{rows:,}", f"{len(data.heldout):,}",
            )  # fmt: skip
        if self._timer.is_limited and devices.is_chief:
            self._judge.work_ahead()
            if self._has_start and 0 in self._run.checkpoints.steps():
                self._judge.heldout(self._run.own_checkpoint("0"))
                self._prober.folds(self._run)

        def first_weights() -> Weights:
            weights, rate = initial_weights(), config.optimization.learning_rate
            return to_train_from(weights, rate) if self._probe_rows else weights

        objective = TaskObjective(resolved, devices, data, examples, rows)
        manifest, start = self._manifest(resolved), checkpoint or first_weights
        stage.train(objective, resolved, devices, run, manifest, start, self._timer, label)
        self.has_trained = True

    def write_results(self, self_trains: bool, warnings: list[str]) -> Metrics:
        return write_results(
            self._run, self._data, self._judge, self._prober, self._best_so_far(), self_trains,
            self._timing.affordable_rows, warnings,
        )  # fmt: skip
