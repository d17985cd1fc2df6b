"""How well a run uses its devices: their share of the peak, and whether they wait for batches."""

import functools
import logging
import re
import time
from collections.abc import Callable
from typing import Any

from bertpre.config.hardware import Workload
from bertpre.train.devices import Devices

log = logging.getLogger(__name__)

# TFLOP/s of dense 16-bit products that add up in float32. The first name that matches counts.
_PEAKS = {
    "GB200": 2500, "B200": 2250, "H[12]00 NVL": 835, "H100 PCIe": 756, "G?H[12]00": 989,
    "A[18]00": 312, "A40": 150, "A30": 165, "A10G": 70, "A10": 125, "RTX A6000": 155,
    "L40S": 362, "L40": 181, "L4": 121, "V100-PCIE": 112, "V100": 125, "T4": 65,
    "RTX 5090$": 210, "RTX 4090$": 165, "RTX 3090$": 71,
}  # fmt: skip
_SECONDS_TO_JUDGE, _MOST_BUSY = 30, 0.9


def peak_flops(name: str) -> float | None:
    """Of a GPU, by the driver's name for it. None if it is unknown, or is part of one."""
    found = (x * 1e12 for card, x in _PEAKS.items() if re.search(rf"\b{card}\b", name))
    return None if "MIG" in name else next(found, None)


class Speedometer:
    def __init__(self, step: Workload, devices: Devices, make_batch: Callable[[int], Any]) -> None:
        peaks = [peak_flops(name) for name in devices.gpu_names]
        is_known = all(peaks) and devices.precision != "float32"
        self._peak = devices.workers * sum(filter(None, peaks)) if is_known else 0
        self._make_batch = make_batch
        self._token_flops = functools.cache(
            lambda length: step._replace(batch_size=1, length=length).flops / length
        )
        self._flops, self._tokens = 0.0, 0  # of all batches so far, with their padding
        self._busy = self._seconds = 0.0  # of the thread that makes batches, and of training
        self._has_warned = False

    def batch(self, step: int) -> Any:
        """Makes the step's batch, and notes how long that takes."""
        started = time.perf_counter()
        batch = self._make_batch(step)
        self._busy += time.perf_counter() - started
        if self._peak:
            self._flops += batch[0].size * self._token_flops(batch[0].shape[-1])
            self._tokens += batch[0].size
        return batch

    def metrics(self, tokens: int, seconds: float) -> dict[str, float | None]:
        """Of so many real tokens in so many seconds. Padding and recomputing count as no work."""
        self._warn_if_starved(seconds)
        if not (seconds and self._peak):
            return {"tokens_per_second": tokens / seconds if seconds else None}
        share = tokens / seconds * self._flops / self._tokens / self._peak
        return {"tokens_per_second": tokens / seconds, "share_of_peak": share}

    def _warn_if_starved(self, seconds: float) -> None:
        """The loop's own waits prove nothing, since it runs ahead of a GPU that is still busy."""
        self._seconds += seconds
        if self._seconds < _SECONDS_TO_JUDGE:
            return
        if self._busy > _MOST_BUSY * self._seconds and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Training waits for its batches: the thread that makes them is never idle. Put "
                "--output_dir on a local disk, and give the job more CPU cores. With many GPUs, "
                "start a worker for each few of them, since each worker makes its own batches."
            )
        self._busy = self._seconds = 0.0
