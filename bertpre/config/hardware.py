"""What the devices can hold and how fast they are, as far as a run's plan depends on it."""

import dataclasses
import math
from typing import NamedTuple

from bertpre.config import Budget
from bertpre.config.costs import ONE_EVALUATION, Costs
from bertpre.models.architecture import LONGEST_WHOLE, QUERY_BLOCK, Architecture

_CPU_MICRO_BATCH_FLOATS = 1 << 25
_COMPILING_FLOPS = 2.5e11  # what a CPU could have done while one layer compiles
# Rough, and only until a run has measured its own. A GPU also checks its step.
_TRACING_SECONDS, _SECONDS_TO_COMPILE_A_LAYER, _SLOWER_FOR_A_GPU = 2.0, 2.5, 2
_CHECKPOINT_SECONDS_A_PARAMETER = 8e-8  # with its two moments, written, hashed and synced
USUAL_EVALUATION_TOKENS = 1024 * 128
BFLOAT16_HIDDEN_SIZE = 256  # below it, converting costs a CPU what the products save
RUNTIME_BYTES = 8e8
_USABLE_MEMORY = 0.8  # of a GPU's, since the estimate is good to a fifth
# However little a GPU has to do, the host takes about this long to launch a step on it.
_HOST_SECONDS_PER_GPU, _SHORTEST_GPU_STEP = 1e-3, 4e-3


class Workload(NamedTuple):
    """One training step."""

    model: Architecture
    batch_size: int
    length: int
    masked_fraction: float  # of the tokens, each of which has logits over the vocabulary
    recompute: bool = False
    optimizer: str = "adamw"
    softmax_samples: int = 0
    teacher_layers: int = 0  # in distillation

    @property
    def logits(self) -> int:
        """Of each masked token."""
        return min(self.softmax_samples or self.model.vocab_size, self.model.vocab_size)

    @property
    def flops(self) -> float:
        tokens = self.batch_size * self.length
        if self.teacher_layers:  # a forward pass costs a third of a layer in training
            forward = self.model.token_flops(self.length)
            return tokens * forward * (3 + self.teacher_layers / self.model.num_hidden_layers)
        as_trained = dataclasses.replace(self.model, vocab_size=self.logits)
        return tokens * as_trained.training_flops(self.length, self.masked_fraction)


class Hardware(NamedTuple):
    flops_per_second: float = 1e11  # of one device; a rough sustained rate
    devices: int = 1  # on all workers
    workers: int = 1
    gpu_bytes: float = 0  # of the smallest GPU, or 0 on a CPU
    activation_bytes: int = 4
    takes_all: bool = False  # of the devices, whether or not the step can keep them busy
    seconds_gone: float = 0  # of --max_minutes, once the data is ready
    slowdown: float = 1  # of the work outside training, by other jobs on the machine

    def replicas(self, step: Workload) -> int:
        """The devices to use. Each one divides the arithmetic, but adds to the host's work."""
        if not self.gpu_bytes or self.workers > 1 or self.takes_all:
            return self.devices
        useful = math.sqrt(step.flops / self.flops_per_second / _HOST_SECONDS_PER_GPU)
        if useful >= self.devices:
            return self.devices
        return max(n for n in range(1, max(1, int(useful)) + 1) if step.batch_size % n == 0)

    def steps_per_minute(self, step: Workload) -> float:
        seconds = step.flops / (self.replicas(step) * self.flops_per_second)
        return 60 / (max(seconds, _SHORTEST_GPU_STEP) if self.gpu_bytes else seconds)

    def steps_within(self, budget: Budget, steps_in_epoch: float, step: Workload) -> float:
        """For a budget in minutes, an estimate."""
        by_minutes = self.training_minutes(budget.minutes, step) * self.steps_per_minute(step)
        return min(budget.steps, budget.epochs * steps_in_epoch, by_minutes)

    def training_minutes(self, minutes: float, step: Workload) -> float:
        """An estimate of what --max_minutes leaves for steps."""
        tokens = min(USUAL_EVALUATION_TOKENS, self.evaluation_tokens(minutes, step))
        return self.costs(step, tokens).training_seconds(60 * minutes, self.seconds_gone) / 60

    def evaluation_tokens(self, minutes: float, step: Workload) -> float:
        """The most that one evaluation has time to read."""
        return ONE_EVALUATION * 60 * minutes / self.costs(step, 1).evaluation

    def costs(self, step: Workload, evaluated_tokens: float) -> Costs:
        """Estimates. Evaluating is a forward pass on one device, with the whole vocabulary."""
        model, masked = step.model, min(step.masked_fraction, 0.15)
        exact = step._replace(batch_size=1, masked_fraction=masked, softmax_samples=0)
        forward = exact.flops / step.length / 3 * (2 if step.teacher_layers else 1)
        compiling = _TRACING_SECONDS + _SECONDS_TO_COMPILE_A_LAYER * model.num_hidden_layers
        compiling *= _SLOWER_FOR_A_GPU if self.gpu_bytes else 1
        speed = self.flops_per_second / (1 if self.gpu_bytes else self.slowdown)
        return Costs(
            compiling=compiling * self.slowdown,
            evaluation=evaluated_tokens * forward / speed,
            checkpoint=_CHECKPOINT_SECONDS_A_PARAMETER * model.parameters,
        )

    def shape_cost(self, step: Workload) -> float:
        """The tokens that a CPU could train on while a shape compiles. A GPU pads cheaply."""
        per_token = step.flops / (step.batch_size * step.length)
        compiling = _COMPILING_FLOPS * step.model.num_hidden_layers
        return math.inf if self.gpu_bytes else compiling / per_token

    def micro_batches(self, step: Workload) -> int:
        """The fewest equal ones that fit a GPU's memory, or a CPU's cache."""
        own = math.ceil(step.batch_size / self.replicas(step))
        counts = (n for n in range(1, own + 1) if own % n == 0)
        return next((n for n in counts if self._fits(step, own // n)), own)

    def _fits(self, step: Workload, sequences: int) -> bool:
        if self.gpu_bytes:
            return self.memory(step, sequences) <= _USABLE_MEMORY * self.gpu_bytes
        model = step.model
        per_token = model.activations(step.length) + step.masked_fraction * step.logits
        # Each micro-batch adds a whole gradient to the sum, so a large model's must not be tiny.
        room = max(_CPU_MICRO_BATCH_FLOATS, 2 * model.parameters)
        return sequences * step.length * per_token <= room

    def memory(self, step: Workload, sequences: int) -> float:
        """Bytes on one device at the peak of a micro-batch, fitted to XLA's plans for a GPU."""
        model, size, masked = step.model, self.activation_bytes, step.masked_fraction
        hidden, layers = model.hidden_size, model.num_hidden_layers
        # Bytes for one token. The last layer is computed at the masked tokens alone.
        attention = model.scores_kept(step.length) / layers  # of an average layer
        scores, logits = size * attention, 4 * masked * step.logits
        layer = size * (8 * hidden + 2 * model.intermediate_size) + 2 * scores
        if model.is_gated:  # it also has a residual stream in float32
            layer += size * model.intermediate_size + (4 - size) * 2 * hidden
        if model.attention_probs_dropout_prob:
            layer += attention  # its mask
        if step.length > LONGEST_WHOLE:  # a block's scores and their gradients
            scores += 3 * 4 * model.num_attention_heads * QUERY_BLOCK
        per_token = (layers - 1 + (masked or 1)) * layer + size * 4 * hidden + max(scores, logits)
        if step.recompute:
            per_token = size * layers * hidden + max(layer + scores, logits)

        table = model.vocab_size * hidden
        own = max(table, model.parameters / self.replicas(step))  # whose optimizer state is here
        # Weights, gradients and two moments. Muon has one, but the token table has Adam's two.
        floats = 2 * model.parameters + own + (table if step.optimizer == "muon" else own)
        if sequences * self.replicas(step) < step.batch_size:
            floats += model.parameters  # the sum of the micro-batches' gradients
        rounded_weights = 2 * model.parameters if size == 2 else 0
        return RUNTIME_BYTES + 4 * floats + rounded_weights + sequences * step.length * per_token
