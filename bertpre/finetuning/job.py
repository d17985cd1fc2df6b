"""What a fine-tuning run has to work with, and which of its stages it will take."""

import dataclasses
import logging
import math

from bertpre import stage
from bertpre.adapt import SAMPLED_TEXTS, fitting_head, warn_if_split_badly, warn_if_too_large
from bertpre.config import Budget, FinetuneConfig
from bertpre.config.resolve import DataSize, resolve_finetuning
from bertpre.errors import UserError
from bertpre.finetuning import self_training
from bertpre.finetuning.data import read_data
from bertpre.finetuning.results import Judge
from bertpre.finetuning.start import Prober
from bertpre.finetuning.timing import Timing
from bertpre.models.architecture import Weights
from bertpre.plan import Plan
from bertpre.run import Outcome
from bertpre.run.checkpoints import POOLED_BY, Checkpoint, FinetuningManifest
from bertpre.run.forecast import Forecast
from bertpre.tasks import task_of
from bertpre.train.devices import Devices

log = logging.getLogger(__name__)


class Job:
    """It trains nothing. Where workers could decide differently, they take the chief's word."""

    def __init__(self, plan: Plan[FinetuneConfig], devices: Devices, keeps_copies: bool) -> None:
        assert plan.start  # the base model or, for a run that resumes, its own checkpoint
        self.run, self.devices, self.start = plan.run, devices, plan.start
        self.data = data = read_data(plan, plan.start, keeps_copies)
        self.timer, self.resumes = plan.timer, plan.resumes
        task, self.has_trained = data.task, False
        self.examples = task.examples(data.first_stage, data.encoding)

        # What the files showed is stored with the settings, so a resumed run need not guess.
        shown = {"task": task.spec.task, "loss": task.loss_name, **task.column_settings()}
        config = plan.config.with_derived(
            {k: v for k, v in shown.items() if k not in plan.asked.given()}
        )
        sizes, asked = self.examples.sizes, config.finetuning
        usual, longest = (self.examples.tokens(math.ceil(x)) for x in (sizes.mean(), sizes.max()))
        size = DataSize(len(plan.start.tokenizer), len(sizes) * usual, len(sizes), longest)
        facts = plan.facts(stage.with_time_gone(plan, devices, devices.hardware()))
        self.resolved = resolve_finetuning(config, size, task.recipe(plan.start), facts)
        self.timing = Timing(self.resolved, data, self.examples, plan.timer)
        self.judge = Judge(self.resolved, data)
        self.judge.searches &= self.timing.can_search
        self.prober = Prober(self.resolved, data, self.judge)

        self.head = {} if plan.resumes or asked.freeze_encoder else self._trained_head()
        trained = plan.trained
        self.probe_rows = trained.probe_rows if isinstance(trained, FinetuningManifest) else 0
        self.probes = not (plan.resumes or self.head) and bool(task.probe_head(self.resolved.model))
        if asked.freeze_encoder and not (self.probes or self.probe_rows):
            raise UserError(
                "--freeze_encoder is for a new run of classification, regression or tagging, with "
                "the linear head and up to 1,000 labels. Leave it out."
            )
        if asked.freeze_encoder and asked.self_training:
            raise UserError(
                "--freeze_encoder trains no student. Leave out --self_training and --teacher."
            )
        self.trains = self.will_train()
        self.may_self_train = self._may_self_train()
        if not plan.resumes:
            self._check_before_training()
        devices.keep(self.resolved.replicas)
        self.timer.costs = self.timing.costs(plan.run.checkpoints.newest_record(), self.trains)

    def _check_before_training(self) -> None:
        """What only a later stage reads is better refused now."""
        start, data, resolved, timing = self.start, self.data, self.resolved, self.timing
        asked, budget = resolved.config.finetuning, resolved.config.training.budget
        if asked.teacher:
            self_training.open_teacher(asked.teacher, data.task, self.judge.placement)
        if asked.unlabeled_file and self.may_self_train:
            corpus = self_training.Unlabelled(asked.unlabeled_file, data.task.spec.text_columns)
            next(corpus.passages(), None)
        rows = range(0, len(data.train), math.ceil(len(data.train) / SAMPLED_TEXTS))
        texts = [" ".join(column[row] for column in data.train.texts) for row in rows]
        warn_if_split_badly(start, texts, is_finetuning=True)
        if not asked.freeze_encoder:
            warn_if_too_large(
                start.name, timing.step, budget, timing.steps_in_epoch, resolved.hardware
            )

    def forecast(self) -> Forecast:
        newest, seconds = self.run.checkpoints.newest_record(), self._start_seconds(self.trains)
        return self.timing.forecast(
            self.resolved, newest, seconds, self.trains, self.may_self_train
        )

    # Step 0

    def _trained_head(self) -> Weights:
        """That of the starting model, if it fits the task."""
        task, model, theirs = self.data.task, self.resolved.model, task_of(self.start)
        own = task.head.shapes(model).keys() - (model.encoder_shapes() | model.pooler_shapes())
        spec = theirs.spec if theirs else None
        head = fitting_head(self.start, spec, task.spec, own, task.target_scale)
        if head and spec:
            task.spec.options["kept_head"] = True
            if pooling := spec.options.get(POOLED_BY):
                task.use_pooling(pooling)
        return head

    def _start_seconds(self, trains: bool) -> float:
        """That step 0 will still take."""
        return self.timing.start_seconds(self.probes, trains) if self.probes or self.head else 0.0

    @property
    def has_start(self) -> bool:
        """Whether step 0 could be the model."""
        return bool(self.probes or self.probe_rows or self.data.task.spec.options.get("kept_head"))

    def step_0(self) -> Checkpoint | None:
        """If it could be the model, and is kept."""
        is_there = self.has_start and 0 in self.run.checkpoints.steps()
        return self.run.own_checkpoint("0") if is_there else None

    def best_so_far(self) -> Checkpoint:
        """Of the first stage."""
        return self.judge.first_or_start(self.run.own_checkpoint(), self.step_0())

    # The first model

    def will_train(self) -> bool:
        """Not if step 0 is a model already, and there is time for only a few steps beyond it."""
        if self.resolved.config.finetuning.freeze_encoder:
            return False
        run, timing, budget = self.run, self.timing, self.resolved.config.training.budget
        is_worthwhile, newest = True, run.checkpoints.newest_record()
        has_student = (outcome := run.outcome) and outcome.self_trains
        if not self.resumes and (self.probes or self.head):
            seconds_first = self._start_seconds(True) + timing.baseline_seconds
            is_worthwhile = timing.is_worth_training(seconds_first)
        elif newest and not newest.state.step and self.has_start and not has_student:
            is_done = run.current_results() and Budget.of(newest.manifest.settings) == budget
            is_worthwhile = not is_done and timing.is_worth_training()
        return bool(self.devices.from_chief(is_worthwhile))

    def needs_first_model(self) -> bool:
        """Otherwise the probe teaches in its place."""
        run, asked, is_needed = self.run, self.resolved.config.finetuning, True
        has_corpus = asked.unlabeled_file and asked.baseline and not asked.teacher
        is_open = self.probe_rows and not self.timing.has_length
        if self.devices.is_chief and has_corpus and is_open and run.checkpoints.steps() == [0]:
            is_needed = self_training.needs_first_model(self.judge, self.data, run.own_checkpoint())
        if not is_needed:
            log.info("The probe and the simple models teach, so the student has all of the time.")
        return bool(self.devices.from_chief(is_needed))

    def can_go_on(self) -> bool:
        """Not if a first model has had its minutes, and the rest are too few to compile again."""
        newest, timer = self.run.checkpoints.newest_record(), self.timer
        is_over = False
        if newest and newest.state.minutes_used_up:
            is_same = Budget.of(newest.manifest.settings) == self.resolved.config.training.budget
            is_late = timer.spare < 2 * timer.costs.compiling
            is_over = is_same and (is_late or bool(self.run.current_results()))
        return not self.devices.from_chief(is_over)

    # The student

    def _may_self_train(self) -> bool:
        config, earlier = self.resolved.config, Outcome.read(self.run.outcome_file)
        may = self.data.may_self_train and (not earlier or earlier.self_trains)
        is_asked_for = config.finetuning.self_training or config.finetuning.unlabeled_file
        is_open = may and self.trains and not (is_asked_for or self.resumes)
        why_not = self_training.why_no_crops(self.data.train) if is_open else ""
        if is_open and not self.timing.has_time_for_two:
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

    def is_teaching(self) -> bool:
        """More minutes go to a student that has begun. More steps or epochs start it afresh."""
        has_student = (outcome := self.run.outcome) and outcome.self_trains
        return bool(self.devices.from_chief(bool(has_student and not self.timing.has_length)))

    def wants_student(self) -> bool:
        """For the chief, which records the choice."""
        run, asked = self.run, self.resolved.config.finetuning
        if outcome := run.outcome:
            return outcome.self_trains
        is_asked_for = bool(asked.self_training or asked.unlabeled_file)
        self_trains = is_asked_for or self_training.is_worthwhile(
            self.judge, self.data, run, self.best_so_far()
        )
        Outcome(run.own_checkpoint("last").weights_sha256, self_trains).write(run.outcome_file)
        return self_trains
