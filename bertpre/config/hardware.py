"""What the devices can hold and how fast they are, as far as a run's plan depends on it."""

import math
from typing import NamedTuple

from bertpre.config.bert import BertConfig

_CPU_MICRO_BATCH_FLOATS = 1 << 25
_RUNTIME_BYTES = 8e8
_USABLE_MEMORY = 0.8  # of a GPU's, since the estimate is good to a fifth
# However little a GPU has to do, the host takes about this long to launch a step on it.
_HOST_SECONDS_PER_GPU, _SHORTEST_GPU_STEP = 1e-3, 4e-3


class Workload(NamedTuple):
    """One training step."""

    model: BertConfig
    batch_size: int
    length: int
    masked_fraction: float  # of the tokens, each of which has logits over the vocabulary
    recompute: bool = False

    @property
    def flops(self) -> float:
        tokens = self.batch_size * self.length
        return tokens * self.model.training_flops(self.length, self.masked_fraction)


class Hardware(NamedTuple):
    flops_per_second: float = 1e11  # of one device; a rough sustained rate
    devices: int = 1  # on all workers
    workers: int = 1
    gpu_bytes: float = 0  # of the smallest GPU, or 0 on a CPU
    activation_bytes: int = 4

    def replicas(self, step: Workload) -> int:
        """The devices to use. Each one divides the arithmetic, but adds to the host's work."""
        if not self.gpu_bytes or self.workers > 1:
            return self.devices
        useful = math.sqrt(step.flops / self.flops_per_second / _HOST_SECONDS_PER_GPU)
        if useful >= self.devices:
            return self.devices
        return max(n for n in range(1, max(1, int(useful)) + 1) if step.batch_size % n == 0)

    def steps_per_minute(self, step: Workload) -> float:
        seconds = step.flops / (self.replicas(step) * self.flops_per_second)
        return 60 / (max(seconds, _SHORTEST_GPU_STEP) if self.gpu_bytes else seconds)

    def micro_batches(self, step: Workload) -> int:
        """The fewest equal ones that fit a GPU's memory, or a CPU's cache."""
        own = math.ceil(step.batch_size / self.replicas(step))
        counts = (n for n in range(1, own + 1) if own % n == 0)
        return next((n for n in counts if self._fits(step, own // n)), own)

    def _fits(self, step: Workload, sequences: int) -> bool:
        if self.gpu_bytes:
            return self.memory(step, sequences) <= _USABLE_MEMORY * self.gpu_bytes
        model = step.model
        per_token = model.activations(step.length) + step.masked_fraction * model.vocab_size
        # Each micro-batch adds a whole gradient to the sum, so a large model's must not be tiny.
        room = max(_CPU_MICRO_BATCH_FLOATS, 2 * model.parameters)
        return sequences * step.length * per_token <= room

    def memory(self, step: Workload, sequences: int) -> float:
        """Bytes on one device, for a micro-batch of so many sequences."""
        model = step.model
        kept = model.activations(step.length)
        if step.recompute:
            kept = kept // model.num_hidden_layers + model.num_hidden_layers * model.hidden_size
        logits = step.masked_fraction * model.vocab_size
        per_token = kept * self.activation_bytes + 2 * 4 * logits
        # Weights, two moments and two gradients, in float32.
        return _RUNTIME_BYTES + 20 * model.parameters + sequences * step.length * per_token
