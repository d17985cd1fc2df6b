"""What pretraining and fine-tuning both do around the trainer."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bertpre import report, storage
from bertpre.config import Budget, Config
from bertpre.config.hardware import Hardware
from bertpre.config.recipes import TaskRecipe
from bertpre.config.resolve import DataSize, Resolved, resolve_finetuning, resolve_pretraining
from bertpre.config.schema import Settings
from bertpre.models.architecture import Weights
from bertpre.plan import Plan
from bertpre.report.verdict import repeats_warning
from bertpre.run import Run
from bertpre.run.checkpoints import Checkpoint, Manifest, State
from bertpre.run.metrics import counted, duration
from bertpre.run.timer import Timer, slowdown
from bertpre.train import Trainer
from bertpre.train.check import check_step, why_not_fused
from bertpre.train.devices import Devices, device_errors_explained
from bertpre.train.discovery import missing_gpu_warning
from bertpre.train.optimizers import make_optimizer
from bertpre.train.plugins import Schedule, make_callbacks
from bertpre.train.step import Objective

log = logging.getLogger(__name__)


def settle(plan: Plan[Any], devices: Devices) -> None:
    """Before any long work: refuses what is mistyped, and chooses what depends on the devices."""
    recipe = _roughly_resolved(plan).config.optimization
    make_optimizer(recipe, "matrices", lambda: 1.0)
    Schedule(recipe)
    make_callbacks(plan.asked.training.callbacks)
    _warn(missing_gpu_warning(plan.asked.devices.device))
    if plan.is_unsized:
        plan.choose_auto_sizes(with_time_gone(plan, devices, devices.measured()))
    devices.choose_precision(plan.wants_bfloat16)
    rough = _roughly_resolved(plan)
    why_not_fused(rough.config.devices.attention, rough.model, devices)


def with_time_gone(plan: Plan[Any], devices: Devices, hardware: Hardware) -> Hardware:
    """For planning with what --max_minutes leaves, by the chief's clock."""
    if not plan.timer.is_limited:
        return hardware
    gone = plan.timer.elapsed + plan.preparing_seconds() if devices.is_chief else 0.0
    gone, slower = map(devices.from_chief, (gone, slowdown()))
    return hardware._replace(seconds_gone=gone, slowdown=max(1.0, slower))


def _roughly_resolved(plan: Plan[Any]) -> Resolved[Any]:
    """Its numbers depend on the data, but its optimizer, its schedule and its heads do not."""
    data, facts = DataSize(vocab_size=1, tokens=1), plan.facts(Hardware())
    if isinstance(plan.asked, Config):
        return resolve_pretraining(plan.asked, data, facts)
    return resolve_finetuning(plan.config, data, TaskRecipe(), facts)


@contextlib.contextmanager
def on_devices(plan: Plan[Any]) -> Iterator[Devices]:
    """Joins the devices, and has the chief lock the run's folder."""
    with device_errors_explained():
        devices = Devices(plan.asked.devices)
        settle(plan, devices)
        with plan.run.locked() if devices.is_chief else contextlib.nullcontext():
            yield devices


def checkpoint_to_resume(run: Run, devices: Devices) -> Checkpoint | None:
    """The chief moves damaged checkpoints aside before the others look."""
    found = run.checkpoints.latest(set_damaged_aside=True) if devices.is_chief else None
    devices.wait_for_all()
    found = found if devices.is_chief else run.checkpoints.latest()
    devices.wait_for_all()
    if found:
        run.check_vocabulary(found)
    return found


def is_finished(
    checkpoint: Checkpoint | None, resolved: Resolved[Any], steps_in_epoch: float
) -> bool:
    """A run that stopped early resumes if its budget or callbacks change."""
    if checkpoint is None:
        return False
    state, before, config = checkpoint.state, checkpoint.manifest.settings, resolved.config.training
    is_same = config.budget == Budget.of(before)
    if state.stopped_early and is_same and list(config.callbacks) == before["callbacks"]:
        return True
    return resolved.budget.spent(state.step, state.seconds_of_budget, steps_in_epoch) >= 1


def say_finished(state: State) -> None:
    log.info(
        "This run is finished, at step %s after %.1f minutes. To train further, give a larger "
        "--num_train_steps, --num_train_epochs or --max_minutes.",
        f"{state.step:,}", state.waited / 60,
    )  # fmt: skip


def train(
    objective: Objective,
    resolved: Resolved[Any],
    devices: Devices,
    run: Run,
    manifest: Manifest,
    start: Checkpoint | Callable[[], Weights],
    timer: Timer,
    label: str = "Training",
) -> None:
    """From a checkpoint, or from the initial weights that a function gives."""
    if devices.is_chief:
        storage.write_file(run.config, resolved.config.to_toml())
    settings = resolved.config.as_dict()
    manifest = dataclasses.replace(manifest, settings=settings, precision=devices.precision)
    with ThreadPoolExecutor(2) as threads:  # initial weights take about as long as compiling
        made = None if isinstance(start, Checkpoint) else threads.submit(start)
        trainer = Trainer(objective, resolved, devices, run, manifest, timer)
        check_step(trainer.step, objective, resolved, devices)
        # A GPU may lack the memory for both at once.
        warmed = None if devices.gpus else threads.submit(objective.warm_up)
        if made and devices.workers == 1:
            with timer.measuring("compiling"):
                trainer.step.compile()
        warmed.result() if warmed else objective.warm_up()
    if isinstance(start, Checkpoint):
        trainer.resume(start)
    elif made:  # machines can round otherwise, so every worker takes the chief's
        weights = {name: devices.array_from_chief(x) for name, x in made.result().items()}
        objective.network.set_weights(weights)
        del made, weights
    left = max(0.0, timer.training_left(trainer.state.seconds, resolved.share_of_minutes))
    _announce(resolved, objective.steps_in_epoch, devices, left)
    with report.kept_up_to_date(run, devices.is_chief) as refresh_report:
        trainer.train(refresh_report, label)
    state, last_step = trainer.state, resolved.budget.last_step(objective.steps_in_epoch)
    if math.isinf(last_step):  # so the epochs were not known before
        _warn(repeats_warning(state.step / objective.steps_in_epoch))
    elif state.step < last_step and not state.stopped_early:
        planned = counted(last_step, "step")
        log.info("The time from --max_minutes ran out after %s of %s.", f"{state.step:,}", planned)


def _warn(warning: str | None) -> None:
    if warning:
        log.warning("%s", warning)


def _announce(
    resolved: Resolved[Any], steps_in_epoch: float, devices: Devices, seconds: float
) -> None:
    budget, warmup = resolved.budget, resolved.config.optimization.num_warmup_steps
    steps = budget.last_step(steps_in_epoch)
    limits = [counted(steps, "step")] if math.isfinite(steps) else []
    if math.isfinite(seconds):
        first = ", whichever ends first" if limits else ""
        limits.append(f"the {duration(seconds)} that --max_minutes leaves{first}")
    log.info("Training on %s, for %s", devices, " or ".join(limits))
    if math.isfinite(steps):
        _warn(repeats_warning(steps / steps_in_epoch))
    if (size := resolved.step.batch_size) < devices.replicas:
        log.warning(
            "--train_batch_size=%d leaves %d of the %d devices idle. Raise it, or use fewer.",
            size, devices.replicas - size, devices.replicas,
        )  # fmt: skip
    if warmup > steps:
        log.warning(
            "--num_warmup_steps=%d is longer than the run, so the learning rate never peaks.",
            warmup,
        )


def complete_folder(run: Run, config: Settings) -> None:
    """A run that was finished already may have lost its config or its report."""
    if not run.config.exists():
        storage.write_file(run.config, config.to_toml())
    report.write_if_stale(run)
