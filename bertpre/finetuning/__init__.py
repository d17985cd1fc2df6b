"""A fine-tuning run: a probe, a first model, perhaps a student, then the results and the export."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable

import numpy as np
import safetensors.numpy

from bertpre import export, migrate, stage, storage
from bertpre.adapt import continued_weights, cut
from bertpre.config import FinetuneConfig
from bertpre.config.resolve import Resolved
from bertpre.dataset.sequences import Examples
from bertpre.errors import UserError
from bertpre.finetuning import self_training
from bertpre.finetuning.job import Job
from bertpre.finetuning.objective import TaskObjective, heldout_metrics, trained_shapes
from bertpre.finetuning.outcome import write_results
from bertpre.models.architecture import Weights
from bertpre.plan import Plan
from bertpre.progress import collected_warnings
from bertpre.run import Result, Run
from bertpre.run.checkpoints import FinetuningManifest, State
from bertpre.run.forecast import Forecast
from bertpre.run.metrics import FORMAT_VERSION, ON_TRAINING_DATA, counted, format_metrics, scored_on
from bertpre.run.trackers import report_results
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
            job = Job(plan, devices, keeps_copies=devices.is_chief)
            job.forecast().warn_if_short()
        _begin(job)
        self_trains = job.trains and job.may_self_train
        if self_trains and not job.is_teaching():
            if job.needs_first_model():
                _train_first_model(job, self_training.FIRST_STAGE_FRACTION, "First model")
            self_trains = bool(devices.from_chief(devices.is_chief and job.wants_student()))
        if self_trains:
            _train_student(job)
        elif job.trains and job.can_go_on():
            _train_first_model(job, 1.0, "Training")  # it has all of the time

        if not devices.is_chief:
            best = run.own_checkpoint().state
            return Result(run.path, None, best.step, best.evaluation)
        if job.has_trained or not (results := run.current_results()):
            results = write_results(job, self_trains, warnings)
            report_results(run, job.resolved.config.as_dict(), results, plan.timer)
        elif job.resolved.config.finetuning.freeze_encoder:
            log.info("This run is finished. To train the encoder too, use a new --output_dir.")
        else:
            stage.say_finished(run.own_checkpoint("last").state)
        stage.complete_folder(run, job.resolved.config)
        return Result(run.path, export.when_done(run), run.checkpoint().state.step, results)


def forecast(plan: Plan[FinetuneConfig], devices: Devices) -> Forecast:
    """For a dry run, which writes nothing."""
    return Job(plan, devices, keeps_copies=False).forecast()


def _initial_weights(job: Job) -> Weights:
    task, model = job.data.task, job.resolved.model
    shapes, seed = trained_shapes(task, model), job.resolved.config.training.random_seed
    # A new head learns to read the first layers.
    start = cut(job.start, model.num_hidden_layers, bool(job.head) or not task.has_new_head)
    reader = (job.probes and task.probe_head(model)) or task.head
    unread = shapes.keys() - reader.shapes(model).keys()
    own = job.head | task.initial_weights(start, job.examples, seed)
    return continued_weights(start, model, shapes, start.tokenizer, seed, unread, own)


def _manifest(job: Job, resolved: Resolved[FinetuneConfig]) -> FinetuningManifest:
    data, config = job.data, resolved.config
    return FinetuningManifest(
        settings=config.as_dict(),
        model=resolved.model,
        max_length=config.finetuning.max_seq_length,
        vocabulary=vocabulary_hash(job.run.vocab),
        precision=job.devices.precision,
        tables=data.hashes,
        task_head=data.task.spec,
        target_scale=data.task.target_scale,
        has_early_split=data.has_early_split,
        probe_rows=job.probe_rows,
    )


def _begin(job: Job) -> None:
    """Saves the vocabulary; and step 0, if it could be the model or a student's start."""
    run, devices, config = job.run, job.devices, job.resolved.config
    if devices.is_chief and job.timer.is_limited and not run.current_results():
        job.judge.work_ahead()
    has_step_0 = not job.resumes and (job.has_start or job.may_self_train)
    if devices.is_chief and not job.resumes:
        save_vocabulary(run.vocab, job.start.tokenizer, {"model": config.finetuning.model})
    if devices.is_chief and has_step_0:
        _save_step_0(job)
    devices.wait_for_all()
    if has_step_0 and isinstance(manifest := run.manifest, FinetuningManifest):
        job.data.task.spec.options.update(manifest.task_head.options)  # the chief's pooling
        job.probe_rows, job.resumes = manifest.probe_rows, True
        job.trains = job.trains and job.will_train()  # now by the clock
    if not job.trains and not config.finetuning.freeze_encoder and not run.current_results():
        log.info(
            "--max_minutes=%g leaves time for about %s, too few to improve on the %s, which "
            "is kept. To train, give more minutes, or --num_train_steps.",
            config.training.max_minutes, counted(int(job.timing.possible_steps()), "step"),
            "probe" if job.probe_rows else "trained head",
        )  # fmt: skip


def _save_step_0(job: Job) -> None:
    """If it could be the model, it is evaluated, as it may be all that the run makes."""
    run, data, state, weights = job.run, job.data, State(), _initial_weights(job)
    loss = None  # the probe's, which stands in where the predictions do not show theirs
    if job.probes:
        limits = job.timing.probe_rows(job.trains), *job.timing.probe_deadline(job.trains)
        head, job.probe_rows, loss = job.prober.fit(weights, *limits)
        weights |= head
    storage.write_file(run.config, job.resolved.config.to_toml())
    if job.has_start:
        runner = job.judge.runner_of(data.task.head, weights)
        predictions = data.task.predict_labelled(runner, data.heldout)
        metrics = heldout_metrics(data, predictions, lambda: loss)
        metrics |= {ON_TRAINING_DATA: True} if data.roles.are_trained_on else {}
        state.evaluation = {"step": 0, **metrics}
        log.info("Before training, %s: %s", scored_on(metrics), format_metrics(metrics))
        record = {"split": "eval", "tokens": 0, "seconds": 0.0, "epoch": 0.0} | state.evaluation
        line = json.dumps(record | {"format_version": FORMAT_VERSION}, default=float)
        storage.write_file(run.metrics, line + "\n")
    state.elapsed = job.timer.elapsed
    run.checkpoints.save(state, _manifest(job, job.resolved), weights, {}, keep=1)
    if job.has_start:
        job.judge.remember(run.own_checkpoint("0"), predictions)


def _train_first_model(job: Job, share_of_minutes: float, label: str) -> None:
    resolved = dataclasses.replace(job.resolved, share_of_minutes=share_of_minutes)
    _train(job, job.run, resolved, job.examples, lambda: _initial_weights(job), label)


def _train_student(job: Job) -> None:
    run, data = job.run, job.data
    if job.devices.is_chief and not self_training.has_lesson(run):
        self_training.write_lesson(
            run, job.resolved, data, job.judge, job.prober.folds(run), job.best_so_far(),
            job.timing.row_tokens, job.timer,
        )  # fmt: skip
    job.devices.wait_for_all()
    lesson = self_training.read_lesson(run.student.labels)
    examples = self_training.student_examples(lesson, data)
    resolved = self_training.resolve_student(job.resolved, lesson, examples)
    if not job.timing.has_length:
        job.timer.least_training = 0.0  # there is a model already, so it need not end late
    _train(job, run.student, resolved, examples, lambda: _students_weights(run), "Student")


def _students_weights(run: Run) -> Weights:
    if not run.start.exists():
        return run.own_checkpoint("0").weights()
    try:
        return safetensors.numpy.load_file(path := run.start / "model.safetensors")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{path}, which the student starts from, cannot be read ({error}). Restore it, or "
            "use a new --output_dir."
        ) from None


def _train(
    job: Job,
    run: Run,
    resolved: Resolved[FinetuneConfig],
    examples: Examples,
    initial_weights: Callable[[], Weights],
    label: str,
) -> None:
    data, devices, config = job.data, job.devices, resolved.config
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
    earlier = checkpoint or job.run.checkpoints.newest_record()
    if rows := job.timing.sampled_rows(earlier):
        log.info(
            "To fit --max_minutes, evaluations read %s of the held-out rows. The final scores "
            "are of all %s.", f"{rows:,}", f"{len(data.heldout):,}",
        )  # fmt: skip
    if job.timer.is_limited and devices.is_chief:
        job.judge.work_ahead()
        if step_0 := job.step_0():
            job.judge.heldout(step_0)
            job.prober.folds(job.run)

    def first_weights() -> Weights:
        weights, rate = initial_weights(), config.optimization.learning_rate
        return to_train_from(weights, rate) if job.probe_rows else weights

    objective = TaskObjective(resolved, devices, data, examples, rows)
    manifest, start = _manifest(job, resolved), checkpoint or first_weights
    stage.train(objective, resolved, devices, run, manifest, start, job.timer, label)
    job.has_trained = True
