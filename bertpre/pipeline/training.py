"""What pretraining and fine-tuning both do around the trainer."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bertpre.config.resolved import Budget, Resolved
from bertpre.pipeline import reporting, sizing
from bertpre.pipeline.plan import Plan
from bertpre.pretrained.bert import Weights
from bertpre.run.checkpoints import Checkpoint, State
from bertpre.run.folder import Run
from bertpre.run.manifests import Manifest
from bertpre.training.callbacks import make_callbacks
from bertpre.training.devices import Devices, device_errors_explained
from bertpre.training.missing_gpu import missing_gpu_warning
from bertpre.training.optimizers import make_optimizer
from bertpre.training.schedules import Schedule
from bertpre.training.step import TrainingTask
from bertpre.training.trainer import Trainer
from bertpre.training.update import GradientTransform, unchanged

log = logging.getLogger(__name__)


def settle(plan: Plan[Any], devices: Devices) -> None:
    """Before any long work: refuses what is mistyped, and chooses what depends on the devices."""
    make_optimizer(plan.config.optimization, "matrices", lambda: 1.0)
    Schedule(plan.config.optimization)
    make_callbacks(plan.config.training.callbacks)
    if warning := missing_gpu_warning(plan.asked.devices.device):
        log.warning("%s", warning)
    if sizing.is_undecided(plan):
        sizing.choose(plan, devices.measured())
    devices.choose_precision(plan.wants_bfloat16)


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


def is_finished(checkpoint: Checkpoint | None, config: Resolved, steps_in_epoch: float) -> bool:
    """A run that stopped early resumes if its budget or callbacks change."""
    if checkpoint is None:
        return False
    state, before = checkpoint.state, checkpoint.manifest.settings
    is_same = Budget.of(config.settings.as_dict()) == Budget.of(before)
    if state.stopped_early and is_same and list(config.training.callbacks) == before["callbacks"]:
        return True
    return config.training.budget.spent(state.step, state.seconds, steps_in_epoch) >= 1


def say_finished(state: State) -> None:
    log.info(
        "This run is finished, at step %s after %.1f minutes. To train further, give a larger "
        "--num_train_steps, --num_train_epochs or --max_minutes.",
        f"{state.step:,}", state.seconds / 60,
    )  # fmt: skip


def train(
    task: TrainingTask,
    config: Resolved,
    devices: Devices,
    run: Run,
    manifest: Manifest,
    start: Checkpoint | Callable[[], Weights],
    transform: GradientTransform = unchanged,
    label: str = "Training",
) -> None:
    """From a checkpoint, or from the initial weights that a function gives."""
    if devices.is_chief:
        config.save(run.config)
    task.model.encoder.recompute = config.step.recompute
    manifest = dataclasses.replace(manifest, precision=devices.precision)
    with ThreadPoolExecutor(1) as thread:  # initial weights take about as long as compiling
        made = None if isinstance(start, Checkpoint) else thread.submit(start)
        trainer = Trainer(task, config, devices, run, manifest, transform)
        if made and devices.workers == 1:
            trainer.step.compile()
    if isinstance(start, Checkpoint):
        trainer.resume(start)
    elif made:  # machines can round otherwise, so every worker takes the chief's
        task.set_weights({k: devices.array_from_chief(v) for k, v in made.result().items()})
    del made
    _announce(config, task.steps_in_epoch, devices)
    with reporting.kept_up_to_date(run, devices.is_chief) as refresh_report:
        trainer.train(refresh_report, label)


def _announce(config: Resolved, steps_in_epoch: float, devices: Devices) -> None:
    budget, warmup = config.training.budget, config.optimization.num_warmup_steps
    steps = budget.last_step(steps_in_epoch)
    limits = [(steps, f"{steps:,.0f} steps"), (budget.minutes, f"{budget.minutes:g} minutes")]
    end = " or ".join(words for limit, words in limits if math.isfinite(limit))
    log.info("Training on %s, for %s in all", devices, end)
    if warmup > steps:
        log.warning(
            "--num_warmup_steps=%d is longer than the run, so the learning rate never peaks.",
            warmup,
        )


def complete_folder(run: Run, config: Resolved) -> None:
    """A run that was finished already may have lost its config or its report."""
    if not run.config.exists():
        config.save(run.config)
    reporting.write_if_stale(run)
