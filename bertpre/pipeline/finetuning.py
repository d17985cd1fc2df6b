"""A fine-tuning run: a first model, perhaps a student of it, then results.json and the export."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from bertpre import storage
from bertpre.config.resolve import Data
from bertpre.config.resolved import Finetuning
from bertpre.dataset.examples import Examples
from bertpre.dataset.unlabelled import Unlabelled
from bertpre.errors import UserError
from bertpre.model.heads import TaskModel
from bertpre.model.loading import continued_weights
from bertpre.pipeline import advice, exporting, labelled, self_training, training
from bertpre.pipeline.judging import Judge
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.bert import Weights, from_huggingface, to_huggingface
from bertpre.pretrained.handle import PretrainedModel
from bertpre.progress import collected_warnings
from bertpre.run.folder import Result, Run
from bertpre.run.manifests import FinetuningManifest, Outcome
from bertpre.run.metrics import read_records
from bertpre.tasks.finetuning import FinetuningTask
from bertpre.tasks.scoring import plain_scores
from bertpre.tasks.table import TableTask
from bertpre.training.devices import Devices
from bertpre.vocab.files import save_vocabulary, vocabulary_hash

log = logging.getLogger(__name__)

_START = "model.safetensors"


def finetune(plan: Plan[Finetuning]) -> Result:
    run = plan.run
    with training.on_devices(plan) as devices:
        with collected_warnings() as warnings:
            stages = _Stages(plan, devices)
        has_trained = stages.train()
        if not devices.is_chief:
            best = run.own_checkpoint().state
            return Result(run.path, None, best.step, best.evaluation)
        if has_trained or not (results := run.current_results()):
            results = stages.finish(warnings)
        else:
            training.say_finished(run.own_checkpoint("last").state)
        training.complete_folder(run, stages.config)
        best_checkpoint = run.checkpoint()
        export = exporting.export_when_done(run, best_checkpoint)
        return Result(run.path, export, best_checkpoint.state.step, results)


class _Stages:
    """Every worker trains. The chief alone decides, labels and scores, and the others wait."""

    def __init__(self, plan: Plan[Finetuning], devices: Devices) -> None:
        assert plan.start  # the base model or, for a run that resumes, its own checkpoint
        self._run, self._devices, self._start = plan.run, devices, plan.start
        self._data = data = labelled.read_data(plan, plan.start, keeps_copies=devices.is_chief)
        self._examples = data.task.examples(data.train.take(data.first_rows), data.encoding)
        self._hardware = devices.hardware()
        self.config = plan.resolve(self._size(), self._hardware)
        asked, earlier = self.config.task, Outcome.read(plan.run.outcome_file)
        self._may_self_train = labelled.may_self_train(self.config, data.task, data.heldout)
        self._may_self_train &= not earlier or earlier.self_trains
        if asked.teacher and not plan.resumes and isinstance(data.task, TableTask):
            self_training.open_teacher(asked.teacher, data.task)  # better refused now than later
        if asked.unlabeled_file and self._may_self_train and not plan.resumes:
            next(Unlabelled(asked.unlabeled_file, data.task.spec.text_columns).passages(), None)
        if asked.unlabeled_file and not self._may_self_train:
            log.warning(
                "This run has one stage, so --unlabeled_file is not read. See --self_training."
            )
        if not plan.resumes:
            advice.advise_finetuning(
                plan.start, self.config, data.train.texts, len(self._examples), self._hardware
            )
        devices.keep(self.config.training.replicas)

    def _size(self) -> Data:
        """What the files showed is stored with the settings, so a resumed run need not guess."""
        task, sizes = self._data.task, self._examples.sizes
        shown = {"task": task.spec.task, "loss": task.loss_name}
        if isinstance(task, TableTask):
            shown["label_column"] = ",".join(task.spec.label_columns)
            shown["text_column"] = ",".join(task.spec.text_columns)
        usual, longest = (self._examples.tokens(math.ceil(x)) for x in (sizes.mean(), sizes.max()))
        return Data(len(self._start.tokenizer), len(sizes) * usual, len(sizes), longest, shown)

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self.config, self._data)

    def train(self) -> bool:
        """All the stages that are not finished. Returns whether there were any."""
        run, config, has_trained = self._run, self.config, False
        # More minutes go to a student that has begun. Given steps or epochs are the first model's.
        has_length = config.settings.given().keys() & {"num_train_steps", "num_train_epochs"}
        is_teaching = run.outcome and run.outcome.self_trains and not has_length
        if self._may_self_train and not self._devices.from_chief(bool(is_teaching)):
            budget = config.training.budget
            budget = budget._replace(minutes=budget.minutes * self_training.FIRST_STAGE_FRACTION)
            first = dataclasses.replace(config, training=config.training._replace(budget=budget))
            has_trained = self._train(
                run, first, self._examples, self._first_weights, "First model"
            )
            self._may_self_train = bool(
                self._devices.from_chief(self._devices.is_chief and self._decide())
            )
        if not self._may_self_train:  # so the first model has all of the time
            return self._train(run, config, self._examples, self._first_weights) or has_trained
        if self._devices.is_chief:
            usual = self._examples.sequences.lengths.sum() / len(self._examples)
            self_training.write_lesson(run, config, self._data, self._judge, self._hardware, usual)
        self._devices.wait_for_all()
        lesson = self_training.read_lesson(run.student.labels)
        examples = self_training.student_examples(lesson, self._data)
        config = self_training.student_config(config, lesson, examples, self._hardware)
        return (
            self._train(run.student, config, examples, self._kept_weights, "Student") or has_trained
        )

    def _decide(self) -> bool:
        run = self._run
        if outcome := run.outcome:
            return outcome.self_trains
        asked = self.config.task
        self_trains = (
            asked.self_training == "always"
            or bool(asked.unlabeled_file)
            or self_training.is_worthwhile(self._judge, self._data, run)
        )
        Outcome(run.own_checkpoint("last").weights_sha256, self_trains).write(run.outcome_file)
        if not self_trains:
            storage.remove_folder(run.start)
        return self_trains

    def _first_weights(self, model: TaskModel) -> Weights:
        start: PretrainedModel = self._start
        weights = continued_weights(model, start, start.tokenizer, self.config.training.random_seed)
        if self._may_self_train and self._devices.is_chief:
            with storage.new_folder(self._run.start) as folder:
                safetensors.numpy.save_file(to_huggingface(weights), folder / _START)
        return weights

    def _kept_weights(self, model: TaskModel) -> Weights:
        try:
            return from_huggingface(safetensors.numpy.load_file(self._run.start / _START))
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(
                f"{self._run.start / _START}, which the student starts from, cannot be read "
                f"({error}). Restore it, or use a new --output_dir."
            ) from None

    def _train(
        self,
        run: Run,
        config: Finetuning,
        examples: Examples,
        initial_weights: Callable[[TaskModel], Weights],
        label: str = "Training",
    ) -> bool:
        """One stage, unless it is finished."""
        data, devices = self._data, self._devices
        checkpoint = training.checkpoint_to_resume(run, devices)
        steps_in_epoch = math.ceil(len(examples) / config.training.train_batch_size)
        if training.is_finished(checkpoint, config, steps_in_epoch):
            return False
        if devices.is_chief and not checkpoint and run is self._run:
            save_vocabulary(run.vocab, self._start.tokenizer, {"model": config.task.model})
        devices.wait_for_all()
        manifest = FinetuningManifest(
            settings=config.settings.as_dict(),
            model=config.model,
            max_length=config.task.max_seq_length,
            vocabulary=vocabulary_hash(run.vocab),
            tables=data.hashes,
            task_head=data.task.spec,
            used_rows_only=True,
            target_scale=data.task.target_scale,
        )
        if checkpoint and isinstance(checkpoint.manifest, FinetuningManifest):
            manifest = dataclasses.replace(checkpoint.manifest, settings=manifest.settings)
        ids = self._trained_ids(examples, manifest)
        # The dropout masks of a run that began in version 1 depend on its shapes.
        keeps_shapes = not manifest.dropout_by_sequence
        shape_cost = math.inf if keeps_shapes else self._hardware.shape_cost(config.step)
        with devices.strategy.scope():
            head = data.task.make_head(config.model, devices.policy)
            model = TaskModel(config.model, head, devices.policy)
            task = FinetuningTask(
                model, data.task, examples, data.heldout, data.encoding, data.class_weights, ids,
                config.training, shape_cost,
            )  # fmt: skip
        start = checkpoint or functools.partial(initial_weights, model)
        training.train(task, config, devices, run, manifest, start, label=label)
        return True

    def _trained_ids(self, examples: Examples, manifest: FinetuningManifest) -> np.ndarray:
        """The rows of the token table that have optimizer state."""
        if not manifest.used_rows_only:
            return np.arange(self.config.model.vocab_size)
        if manifest.dropout_by_sequence:
            return examples.sequences.used_ids()
        # A run that began in version 1 counts the whole training file, uncut.
        data, tokenizer = self._data, self._start.tokenizer
        rows = [data.train] if self.config.task.eval_file else [data.train, data.heldout]
        texts = [text for part in rows for column in part.texts for text in column]
        return np.union1d(tokenizer.encode_texts(texts).ids, tokenizer.special)

    def finish(self, warnings: list[str]) -> dict[str, Any]:
        """Chooses the model, calibrates and scores it, and writes results.json."""
        run, data, best = self._run, self._data, self._run.own_checkpoint()
        outcome = Outcome(run.own_checkpoint("last").weights_sha256, self._may_self_train)
        more: dict[str, Any] = {"warnings": warnings}
        if self._may_self_train:
            student = run.student.own_checkpoint("last")
            is_better = self_training.prefers_student(self._judge, data, best, student)
            outcome = dataclasses.replace(outcome, is_student=is_better)
            lesson = self_training.read_lesson(run.student.labels).record
            more["self_training"] = {
                "exported": "student" if is_better else "first",
                "first": plain_scores(best.state.evaluation),
                "teacher": lesson["teacher"],
                "student": plain_scores(student.state.evaluation),
                "texts": lesson["texts"],
            }
            best = student if is_better else best
        if data.task.couples_examples:  # such a task has no new head, so step 0 is a model too
            first = next((x for x in read_records(run.metrics) if x["split"] == "eval"), {})
            more["starting_model"] = {data.headline: first.get(data.headline)}
        results, outcome = self._judge.results(best, outcome)
        run.write_results(results | more, outcome)
        return results | more
