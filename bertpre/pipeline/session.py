"""What pretraining and fine-tuning both do around the loop."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from bertpre.config import BUDGETS, Architecture, TrainingConfig
from bertpre.export.saved import check_vocabulary
from bertpre.pipeline.settings import Plan
from bertpre.training.budget import Budget
from bertpre.training.checkpoints import Checkpoint, Checkpoints
from bertpre.training.devices import Devices, device_errors_explained, has_nvidia_driver, why_no_gpu
from bertpre.training.loop import check_names

log = logging.getLogger(__name__)

_CPU_PART_FLOATS = 1 << 25


@contextlib.contextmanager
def training_session(plan: Plan[Any]) -> Iterator[Devices]:
    """Joins the devices, and has the chief lock the run's folder."""
    with device_errors_explained():
        devices = Devices(plan.config.devices)
        check_names(plan.config)
        is_wanted = (
            plan.config.devices.device == "auto" and "CUDA_VISIBLE_DEVICES" not in os.environ
        )
        if is_wanted and not devices.gpus and has_nvidia_driver():
            log.warning("TensorFlow sees no GPU, so this runs on the CPU. %s", why_no_gpu())
        with plan.run.locked() if devices.is_chief else contextlib.nullcontext():
            yield devices


def checkpoint_to_resume(plan: Plan[Any], devices: Devices) -> Checkpoint | None:
    """The chief moves damaged checkpoints aside before the others look."""
    checkpoints = Checkpoints(plan.run.checkpoints)
    found = checkpoints.latest(set_damaged_aside=True) if devices.is_chief else None
    devices.wait_for_all()
    found = found if devices.is_chief else checkpoints.latest()
    devices.wait_for_all()
    if found:
        check_vocabulary(plan.run, found)
    return found


def is_finished(
    checkpoint: Checkpoint | None, config: TrainingConfig, steps_in_epoch: float
) -> bool:
    """Says so, too. A run that stopped early carries on if its budget or callbacks change."""
    if checkpoint is None:
        return False
    state, before = checkpoint.state, checkpoint.made_from["settings"]
    is_same = all(getattr(config, name) == before[name] for name in BUDGETS)
    stays_stopped = (
        state.stopped_early and is_same and list(config.callbacks) == before["callbacks"]
    )
    if Budget.of(config, steps_in_epoch).done(state.step, state.seconds) < 1 and not stays_stopped:
        return False
    log.info(
        "This run is finished, at step %s after %.1f minutes. To carry on, give a larger "
        "--num_train_steps, --num_train_epochs or --max_minutes.",
        f"{state.step:,}", state.seconds / 60,
    )  # fmt: skip
    return True


def accumulation_steps(
    shape: Architecture, rows: int, length: int, logits: float, devices: Devices
) -> int:
    """On a CPU, parts of a batch whose activations stay small. `logits` is for one token."""
    if devices.gpus:
        return 1
    floats_in_row = length * (shape.activations(length) + logits)
    # Each part adds a whole gradient to the sum, so a large model's parts must not be too small.
    rows_in_part = max(1, max(_CPU_PART_FLOATS, 2 * shape.parameters) // floats_in_row)
    own_rows = -(-rows // devices.replicas)
    return next(
        n for n in range(1, own_rows + 1) if own_rows % n == 0 and own_rows / n <= rows_in_part
    )
