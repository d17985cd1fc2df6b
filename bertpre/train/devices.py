"""Where a run computes: one device, the GPUs of one machine, or several machines."""

import collections
import contextlib
import errno
import functools
import gc
import logging
import os
import re
import signal
import textwrap
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import loky
import numpy as np
import tensorflow as tf

from bertpre.config import DeviceConfig
from bertpre.config.hardware import Hardware
from bertpre.errors import TrainingError, UserError
from bertpre.models import tensorflow_private
from bertpre.train.discovery import cluster_resolver, count_workers, why_no_gpu

log = logging.getLogger(__name__)

# Rough sustained rates. They only plan a run: its steps, and how many GPUs it can keep busy.
_CORE_FLOPS, _GPU_FLOPS = 6e10, 3e13
_SUSTAINED_FRACTION = 0.5  # of a large product's rate, over a whole step


class Devices:
    """Make it before any other TensorFlow work: a cluster cannot be joined later."""

    def __init__(self, config: DeviceConfig, strategy: Any = None) -> None:
        self.gpus = _choose_gpus(config.device)
        self._config = config
        self._use(strategy or _choose_strategy(self.gpus))
        # The compute capability of the oldest GPU on any worker, so that all choose alike.
        self.capability: tuple[int, int] | None = None
        if self.gpus:
            found = np.zeros((self.workers, 2))
            found[self.worker] = _oldest_capability(self.gpus)
            self.capability = min((int(a), int(b)) for a, b in self.add_up_array(found))
        self.choose_precision(wants_bfloat16=False)

    def choose_precision(self, wants_bfloat16: bool) -> None:
        """`wants_bfloat16` is for `--precision=auto` on a CPU that has it."""
        self.precision = self._config.precision
        if self.precision == "auto" and self.capability:
            self.precision = _gpu_precision(self.capability)
        elif self.precision == "auto":
            all_have_it = wants_bfloat16 and not self.add_up([not cpu_has_bfloat16()])[0]
            self.precision = "bfloat16" if all_have_it else "float32"

    def _use(self, strategy: Any) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        self.local_replicas = len(strategy.extended.worker_devices) if self.replicas > 1 else 1
        self.workers = self.replicas // self.local_replicas
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.first_replica = int(strategy.experimental_local_results(ids)[0])
        self.worker = self.first_replica // self.local_replicas
        self.is_chief = self.worker == 0
        self._sum_over_workers = tf.function(self._sum_of_first_replicas, autograph=False)

    @classmethod
    def planned(cls, config: DeviceConfig) -> Self:
        """For a dry run: it counts the other workers, and does not wait for them."""
        gpus = _choose_gpus(config.device)
        devices = cls(config, _local_strategy(gpus))
        devices.workers = count_workers(cluster_resolver(len(gpus)))
        devices.replicas *= devices.workers
        return devices

    def hardware(self) -> Hardware:
        """As the chief finds it, so that every worker plans the same run."""
        speed = _GPU_FLOPS if self.gpus else _CORE_FLOPS * _cores() / self.local_replicas
        memory: float = tensorflow_private.gpu_bytes() if self.gpus else 0
        speed, memory = map(self.from_chief, (speed, memory))
        activation_bytes = 4 if self.precision == "float32" else 2
        takes_all = self._config.device == "gpu"
        return Hardware(speed, self.replicas, self.workers, memory, activation_bytes, takes_all)

    def measured(self) -> Hardware:
        """With the speed that a large product shows, which takes a second to find out."""
        size = 8192 if self.gpus else 768
        x = tf.ones([size, size], self.precision)
        square = tf.function(lambda x: x @ x, jit_compile=True, autograph=False)
        seconds = []
        for _ in range(20):
            started = time.perf_counter()
            float(square(x)[0, 0])
            seconds.append(time.perf_counter() - started)
        speed = _SUSTAINED_FRACTION * 2 * size**3 / min(seconds)
        return self.hardware()._replace(flops_per_second=self.from_chief(speed))

    def keep(self, replicas: int) -> None:
        """Leaves all but the first of this machine's devices idle."""
        if replicas == self.replicas:
            return
        log.info(
            "Using %d of the %d GPUs: a step is too small to keep more busy. A larger model or "
            "--train_batch_size would; --device=gpu takes them all.", replicas, self.replicas,
        )  # fmt: skip
        names, self.gpus = self.strategy.extended.worker_devices[:replicas], self.gpus[:replicas]
        self._use(mirrored(tuple(names)) if replicas > 1 else tf.distribute.get_strategy())

    @property
    def gpu_names(self) -> list[str]:
        return [_details(gpu).get("device_name", "GPU") for gpu in self.gpus]

    def __str__(self) -> str:
        names = collections.Counter(self.gpu_names)
        gpus = ", ".join(f"{count} x {name}" for name, count in names.items())
        here = f"GPU ({gpus})" if gpus else f"CPU ({_cores()} core{'s' * (_cores() > 1)})"
        if self.workers > 1:
            here += f" on each of {self.workers} workers"
        return f"{here}, {self.precision}"

    def spread(self, batch: Any) -> Any:
        """Deals this worker's sequences to its replicas."""
        if self.replicas == 1:
            return batch

        def of_replica(context: Any) -> Any:
            index = context.replica_id_in_sync_group - self.first_replica
            with tf.device(self.strategy.extended.worker_devices[index]):
                parts = (np.split(field, self.local_replicas)[index] for field in batch)
                return batch._make(map(tf.constant, parts))

        return self.strategy.experimental_distribute_values_from_function(of_replica)

    def by_device(self, values: Any) -> list[Any]:
        """A structure of distributed values as one plain structure for each local device."""
        local = self.strategy.experimental_local_results
        return [
            tf.nest.map_structure(lambda x, i=i: local(x)[i % len(local(x))], values)
            for i in range(self.local_replicas)
        ]

    def add_up(self, values: Sequence[float]) -> list[float]:
        """The sums over workers. Every worker must call it, and waits for the others."""
        return list(self.add_up_array(np.array(values, np.float64)).tolist())

    def add_up_array(self, array: np.ndarray) -> np.ndarray:
        if self.strategy.num_replicas_in_sync == self.local_replicas:  # as in a dry run, too
            return array
        return self._sum_over_workers(array).numpy()

    def from_chief(self, value: float) -> float:
        return self.add_up([value if self.is_chief else 0.0])[0]

    def array_from_chief(self, array: np.ndarray) -> np.ndarray:
        return self.add_up_array(array if self.is_chief else np.zeros_like(array))

    def wait_for_all(self) -> None:
        self.add_up([0.0])

    def _sum_of_first_replicas(self, values: tf.Tensor) -> tf.Tensor:
        def on_replica() -> tf.Tensor:
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            return tf.where(tf.equal(index, self.first_replica), values, tf.zeros_like(values))

        return self.strategy.reduce("sum", self.strategy.run(on_replica), axis=None)


def inference_device(device: str, precision: str = "auto") -> tuple[bool, str]:
    """Whether a GPU is used, and in what precision. It takes memory only as it needs it."""
    gpus = _choose_gpus(device)
    if precision == "auto":
        precision = _gpu_precision(_oldest_capability(gpus)) if gpus else "float32"
    return bool(gpus), precision


def is_disk_full(error: Exception) -> bool:
    """TensorFlow raises one error for a full disk and for full memory."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


@contextlib.contextmanager
def device_errors_explained() -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        if is_disk_full(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        raise UserError(
            "The device ran out of memory. Raise --gradient_accumulation_steps or add "
            "--recompute_activations, neither of which changes the result; or lower "
            "--eval_batch_size, --train_batch_size or --max_seq_length."
        ) from None
    except tf.errors.OpError as error:
        if advice := _advice_on(error):
            raise TrainingError(f"{advice}\nTensorFlow says: {cause_of(error)}") from None
        raise


def _advice_on(error: tf.errors.OpError) -> str | None:
    """TensorFlow raises one error for a lost worker and for a missing compiler."""
    if re.search("ptxas|nvlink|libdevice|PTX compil", cause_of(error)):
        return (
            "XLA could not compile for the GPU with the CUDA that it found. Install bertpre's "
            "[gpu] extra, which brings one. In a script of your own, also set "
            "XLA_FLAGS=--xla_gpu_cuda_data_dir=SITE_PACKAGES/nvidia/cuda_nvcc."
        )
    if "fmha" in cause_of(error).lower():
        return "Fused attention failed. Run the same command with --attention=plain to resume."
    lost = tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError
    if isinstance(error, lost) and cluster_resolver(gpus=0):
        return (
            "Another worker has stopped, or cannot be reached. The checkpoints are whole: run "
            "the same command on every worker to resume."
        )
    return "The device failed. Any checkpoints are whole." if isinstance(error, lost) else None


def cause_of(error: Exception) -> str:
    """Its message in a line, without the stack traces that TensorFlow puts into it."""
    message = re.sub(r"\{\{function_node .*?\}\}", "", str(error)).strip()
    lines = (line.strip() for line in message.splitlines() if not line.startswith("  "))
    noise = "Graph execution error", "Detected at node", "[[", "Stack trace for op"
    kept = dict.fromkeys(line for line in lines if line and not line.startswith(noise))
    return textwrap.shorten(" ".join(kept), 800) or type(error).__name__


def _cores() -> int:
    return int(loky.cpu_count())


def _details(gpu: Any) -> dict[str, Any]:
    return dict(tf.config.experimental.get_device_details(gpu))


def _oldest_capability(gpus: list[Any]) -> tuple[int, int]:
    return min(_details(gpu).get("compute_capability") or (0, 0) for gpu in gpus)


def _gpu_precision(capability: tuple[int, int]) -> str:
    return "bfloat16" if capability >= (8, 0) else "float16"


def _choose_gpus(device: str) -> list[Any]:
    gpus = list(tf.config.get_visible_devices("GPU"))
    if device == "gpu" and not gpus:
        raise UserError(f"--device=gpu, but TensorFlow sees no GPU. {why_no_gpu()}")
    try:
        if device == "cpu" and gpus:
            tf.config.set_visible_devices([], "GPU")
            return []
        for gpu in gpus:
            # A GPU that the calling program has divided into logical ones has its limits already.
            if not tf.config.get_logical_device_configuration(gpu):
                tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:  # the calling program has started TensorFlow, so its choices stand
        if device == "cpu":
            raise UserError(
                "--device=cpu, but this process already uses a GPU. Set CUDA_VISIBLE_DEVICES=-1."
            ) from None
    return gpus


@functools.cache
def mirrored(names: tuple[str, ...] | None = None) -> Any:
    """Over all the GPUs, unless devices are named."""
    tensorflow_private.renumber_all_reduces()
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


def cpu_has_bfloat16() -> bool:
    """Linux alone says."""
    info = Path("/proc/cpuinfo")
    return info.exists() and bool({"avx512_bf16", "amx_bf16"} & set(info.read_text().split()))


@contextlib.contextmanager
def graphs_freed() -> Iterator[None]:
    """For a process that goes on to other jobs.

    A graph holds the weights that it reads, and TensorFlow has no public way to drop one.
    It registers each `tf.custom_gradient` for good, though only tracing needs that. What XLA
    compiled stays even so, since its cache has no eviction.
    """
    gradients = tensorflow_private.registered_gradients()
    before = set(gradients)
    try:
        yield
    finally:
        for name in set(gradients) - before:
            if name.startswith("CustomGradient-"):
                del gradients[name]
        gc.collect()  # graphs are cycles
        tensorflow_private.clear_kernel_cache()
