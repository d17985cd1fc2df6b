"""Where a run computes: one device, the GPUs of one machine, or several machines."""

import collections
import contextlib
import functools
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import loky
import numpy as np
import tensorflow as tf

from bertpre.config import DeviceConfig
from bertpre.errors import TrainingError, UserError
from bertpre.training.cluster import cluster_resolver, count_workers

log = logging.getLogger(__name__)

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}
# Rough sustained rates. They only turn a budget in minutes into a guess at its steps.
_CORE_FLOPS, _GPU_FLOPS = 6e10, 3e13


class Devices:
    """Make it before any other TensorFlow work: a cluster cannot be joined later."""

    def __init__(self, config: DeviceConfig, strategy: Any = None) -> None:
        self.gpus = _choose_gpus(config.device)
        self.strategy = strategy or _choose_strategy(self.gpus)
        self.replicas: int = self.strategy.num_replicas_in_sync
        self.local_replicas = len(self.strategy.extended.worker_devices) if self.replicas > 1 else 1
        self.workers = self.replicas // self.local_replicas
        ids = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.first_replica = int(self.strategy.experimental_local_results(ids)[0])
        self.is_chief = self.first_replica == 0
        self.precision = _choose_precision(config.precision, self.gpus)
        self.policy = _POLICIES[self.precision]
        self._sum_over_workers = tf.function(self._sum_of_first_replicas, autograph=False)

    @classmethod
    def planned(cls, config: DeviceConfig) -> Self:
        """For a dry run: it counts the other workers, and does not wait for them."""
        gpus = _choose_gpus(config.device)
        devices = cls(config, _local_strategy(gpus))
        devices.workers = count_workers(cluster_resolver(len(gpus)))
        devices.replicas *= devices.workers
        return devices

    @property
    def flops_per_second(self) -> float:
        return self.replicas * _GPU_FLOPS if self.gpus else self.workers * _CORE_FLOPS * _cores()

    def __str__(self) -> str:
        names = collections.Counter(_details(gpu).get("device_name", "GPU") for gpu in self.gpus)
        here = ", ".join(f"{count} x {name}" for name, count in names.items())
        here = f"GPU ({here})" if here else f"CPU ({_cores()} cores)"
        return (
            f"{here}{f' on each of {self.workers} workers' * (self.workers > 1)}, {self.precision}"
        )

    def spread(self, batch: Any) -> Any:
        """Deals this worker's rows to its replicas."""
        if self.replicas == 1:
            return batch

        def share(context: Any) -> Any:
            index = context.replica_id_in_sync_group - self.first_replica
            with tf.device(self.strategy.extended.worker_devices[index]):
                parts = (np.split(field, self.local_replicas)[index] for field in batch)
                return batch._make(map(tf.constant, parts))

        return self.strategy.experimental_distribute_values_from_function(share)

    def add_up(self, values: Sequence[float]) -> list[float]:
        """The sums over workers. Every worker must call it, and waits for the others."""
        if self.workers == 1:
            return list(values)
        return list(self._sum_over_workers(tf.constant(values, tf.float64)).numpy().tolist())

    def from_chief(self, value: float) -> float:
        return self.add_up([value if self.is_chief else 0.0])[0]

    def wait_for_all(self) -> None:
        self.add_up([0.0])

    def _sum_of_first_replicas(self, values: tf.Tensor) -> tf.Tensor:
        def on_replica() -> tf.Tensor:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            return tf.where(tf.equal(index, self.first_replica), values, tf.zeros_like(values))

        return self.strategy.reduce("sum", self.strategy.run(on_replica), axis=None)


@contextlib.contextmanager
def device_errors_explained() -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        raise UserError(
            "The device ran out of memory. Raise --gradient_accumulation_steps or add "
            "--recompute_activations, neither of which changes the result; or lower "
            "--eval_batch_size, --train_batch_size or --max_seq_length."
        ) from None
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError):
        raise TrainingError(
            "Another worker has stopped, or cannot be reached. The checkpoints are whole: run "
            "the same command on every worker to carry on."
        ) from None


def _cores() -> int:
    return int(loky.cpu_count())


def _details(gpu: Any) -> dict[str, Any]:
    return dict(tf.config.experimental.get_device_details(gpu))


def _choose_gpus(device: str) -> list[Any]:
    gpus = list(tf.config.get_visible_devices("GPU"))
    if device == "gpu" and not gpus:
        raise UserError(f"--device=gpu, but TensorFlow sees no GPU. {why_no_gpu()}")
    try:
        if device == "cpu" and gpus:
            tf.config.set_visible_devices([], "GPU")
            return []
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:  # the calling program has started TensorFlow, so its choices stand
        if device == "cpu":
            raise UserError(
                "--device=cpu, but this process already uses a GPU. Set CUDA_VISIBLE_DEVICES=-1."
            ) from None
    return gpus


def has_nvidia_driver() -> bool:
    return any(map(os.path.exists, ["/proc/driver/nvidia/version", "/usr/lib/wsl/lib/nvidia-smi"]))


def why_no_gpu() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all: unset it, or use --device=cpu."
    if has_nvidia_driver():
        return "There is an NVIDIA driver, so try: pip install 'tensorflow[and-cuda]'"
    return "No NVIDIA driver was found. Install one, or use --device=cpu."


# A process keeps its strategy. A second one would number its all-reduces from the start again, and
# TensorFlow refuses a number whose shape has changed, as from pretraining to fine-tuning.
@functools.cache
def mirrored(names: tuple[str, ...] | None = None) -> Any:
    """Over all the GPUs, unless devices are named."""
    return tf.distribute.MirroredStrategy(names)


def _local_strategy(gpus: list[Any]) -> Any:
    return mirrored() if len(gpus) > 1 else tf.distribute.get_strategy()


def _choose_strategy(gpus: list[Any]) -> Any:
    return _joined_cluster(len(gpus)) if cluster_resolver(len(gpus)) else _local_strategy(gpus)


@functools.cache
def _joined_cluster(gpus: int) -> Any:
    resolver = cluster_resolver(gpus)
    log.info("Waiting for all %d workers to start.", count_workers(resolver))
    # Left to itself, TensorFlow sends even a GPU's gradients through the host and gRPC.
    collectives = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=collectives.NCCL if gpus else collectives.AUTO
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    if threading.current_thread() is threading.main_thread():
        # Joining installs a native handler that swallows SIGTERM, so ours is put back.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    return strategy


def _choose_precision(asked: str, gpus: list[Any]) -> str:
    if asked != "auto":
        return asked
    if not gpus:
        return "float32"
    oldest = min(_details(gpu).get("compute_capability") or (0, 0) for gpu in gpus)
    return "bfloat16" if oldest >= (8, 0) else "float16"
