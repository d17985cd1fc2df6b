"""Before a run's first step on a GPU: chooses the attention, and checks the step against the CPU.

The check uses random weights. A trained model's gradient on a few sequences can be so near zero
that rounding is most of it, and then no tolerance tells a sound step from a wrong one.
"""

import dataclasses
import importlib.metadata
import logging
import math
import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bertpre import __version__
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import padded
from bertpre.errors import TrainingError, UserError
from bertpre.models import fused_attention
from bertpre.models.agreement import WHOLE, disagreement, gradient_errors
from bertpre.models.architecture import Architecture, Shapes, Weights
from bertpre.train.devices import Devices, cause_of
from bertpre.train.step import Objective, TrainStep

log = logging.getLogger(__name__)

_TOKENS, _LONGEST_ROW = 512, 1024  # that the CPU computes, so that it takes seconds
_DRAWS = 3  # of weights. Bad luck, as with a ReLU at its bend, fails one; a fault fails all.
_MOST_LOSS_ERROR = 0.03
_GAIN = 0.7  # of a matrix: with more, deep layers make tokens alike; with less, attention is flat


def why_not_fused(attention: str, model: Architecture, devices: Devices) -> str | None:
    """None where fused attention applies. `--attention=fused` stops where it does not."""
    if attention == "plain":
        return "you gave --attention=plain"
    reason: str | None = "it needs a GPU"
    if devices.capability:
        reason = fused_attention.why_not(model, devices.precision, devices.capability)
    if reason and attention == "fused":
        raise UserError(
            f"--attention=fused does not apply: {reason}. --attention=auto goes on without it."
        )
    return reason


def check_step(
    step: TrainStep, objective: Objective, resolved: Resolved[Any], devices: Devices
) -> None:
    """Every worker calls it, before the weights are set. All end with the same attention."""
    attention = resolved.config.devices.attention
    reason = why_not_fused(attention, resolved.model, devices)
    if not devices.capability:
        return
    log.info("Compiling the step, and checking it against the CPU.")
    check, fault = _Check(step, objective, resolved, devices), None
    if not reason:
        fault = check.fault(fused=True)
        if fault and attention == "fused":
            raise TrainingError(
                f"Fused attention failed its check: {fault}. --attention=auto goes on without it."
                f"\n{check.facts()}"
            )
    if (reason or fault) and (plain_fault := check.fault(fused=False)):
        raise TrainingError(
            f"The GPU's step differs from the CPU's, so training did not start: {plain_fault}. Try "
            f"--precision=float32, or another GPU or driver.\n{check.facts()}"
        )
    if fault:
        log.warning(
            "Fused attention failed its check, so training goes on with plain attention, which is "
            "slower and takes more memory. The fault: %s.\n%s", fault, check.facts(),
        )  # fmt: skip
    kind = f"plain, not fused: {reason}" if reason else "plain" if fault else "fused"
    log.info(
        "The gradient is within %.1f%% of the CPU's. Attention is %s.", 100 * check.error, kind
    )


class _Computed(NamedTuple):
    loss: float
    gradients: Weights


def _unscaled(gradients: Any, loss: tf.Tensor, scale: float = 1.0) -> _Computed:
    return _Computed(float(loss), {name: x.numpy() / scale for name, x in gradients.items()})


def _is_finite(computed: _Computed) -> bool:
    return all(np.isfinite(x).all() for x in computed.gradients.values())


class _Check:
    def __init__(
        self, step: TrainStep, objective: Objective, resolved: Resolved[Any], devices: Devices
    ) -> None:
        self._step, self._objective, self._devices = step, objective, devices
        self._model, self.error = resolved.model, 0.0
        first = objective.batch(0, 0, 1)
        fewest = 2 if objective.couples_examples else 1
        size = step.micro_batches * step.micro_batch_size // step.micro_batches_for(first)
        rows = min(resolved.step.batch_size, max(fewest, min(size, _TOKENS // first[0].size)))
        self._small = objective.batch(0, 0, rows)
        # Empty rows give it a micro-batch's shape, so the kernels are those that will train.
        self._padded = self._small._make(padded(x, size) for x in self._small)
        self._is_thinned = first[0].size > _LONGEST_ROW
        if self._is_thinned:
            tokens = 5 * _LONGEST_ROW // 8  # still so many that attention takes them in blocks
            self._small = thinned(self._small, tokens * first[0].shape[-1] // first[0].size)

    def fault(self, fused: bool) -> str | None:
        """What is wrong with the step under this attention, on any worker. It is left on."""
        self._objective.network.fuses_attention = fused
        if self._objective.teacher:
            network, model = self._objective.teacher
            model = dataclasses.replace(model, attention_probs_dropout_prob=0.0)  # it has none here
            network.fuses_attention = fused and not why_not_fused("auto", model, self._devices)
        self._step.split_into(self._step.micro_batches)  # which traces it anew
        try:
            fault = self._own_fault()
        except (tf.errors.OpError, ValueError, TypeError) as error:
            if not fused or isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            fault = f"it did not compile or run ({cause_of(error)})"
        is_anywhere = self._devices.add_up([bool(fault)])[0]
        return fault or ("another worker found it wrong, and says how" if is_anywhere else None)

    def _own_fault(self) -> str | None:
        network = self._objective.network
        for seed in range(_DRAWS):
            network.set_weights(_random_weights(network.shapes, seed))
            computed = self._on_devices()
            expected = self._on_cpu("float32")
            errors = [gradient_errors(x.gradients, expected.gradients) for x in computed]
            self.error, rounding = max(x[WHOLE] for x in errors), None
            if any(map(disagreement, errors)):  # is rounding as bad on the CPU?
                rounding = gradient_errors(self._on_cpu("bfloat16").gradients, expected.gradients)
            faults = [disagreement(x, rounding) for x in errors] + [
                f"the loss is {loss:.4g}, and on the CPU {expected.loss:.4g}"
                for loss, _ in computed
                if not abs(loss - expected.loss) <= _MOST_LOSS_ERROR * max(1, abs(expected.loss))
            ]
            if not any(faults):
                return None
        return next(filter(None, faults))

    def _on_devices(self) -> list[_Computed]:
        """Of each of this worker's replicas."""
        try:
            computed = self._scaled_until_finite(self._padded)
            # Of a row that is thinned, the real shape need only compile and be finite.
            if not (self._is_thinned and _is_finite(computed[0])):
                return computed
        except tf.errors.ResourceExhaustedError:  # the trainer will halve the micro-batch
            pass
        return self._scaled_until_finite(self._small)

    def _scaled_until_finite(self, batch: Any) -> list[_Computed]:
        """float16 may overflow under the first loss scale, as in training."""
        scale = float(self._step.updaters[0].loss_scale)
        while True:
            results = self._step.gradients_on_each(batch, scale)
            computed = [_unscaled(gradients, loss, scale) for gradients, loss in results]
            if scale == 1 or _is_finite(computed[0]):
                return computed
            scale = max(1.0, scale / 8)

    def _on_cpu(self, precision: str) -> _Computed:
        """Uncompiled, so by TensorFlow's own kernels, without XLA or the written-out products."""
        objective = self._objective
        networks = [objective.network, *(objective.teacher or ())[:1]]
        were_fused = [network.fuses_attention for network in networks]
        for network in networks:
            network.precision, network.fuses_attention = precision, False
        try:
            with tf.device("CPU:0"):
                return _unscaled(*self._step.gradients_uncompiled(self._small))
        finally:
            for network, was_fused in zip(networks, were_fused, strict=True):
                network.precision, network.fuses_attention = self._devices.precision, was_fused

    def facts(self) -> str:
        packages = (f"{x.name} {x.version}" for x in importlib.metadata.distributions())
        cuda = sorted(x for x in packages if x.startswith(("nvidia-cud", "nvidia-cublas")))
        devices = self._devices
        return (
            "Please put this in a bug report, with what nvidia-smi prints:\n"
            f"  bertpre {__version__}, TensorFlow {tf.__version__}, "
            f"{', '.join(cuda) or 'no CUDA from pip'}\n"
            f"  {devices}, compute capability {devices.capability}\n"
            f"  {type(self._objective).__name__}, micro-batch {self._padded[0].shape}, "
            f"{self._model}\n"
            f"  XLA_FLAGS={os.environ.get('XLA_FLAGS', '')}\n"
            f"  TF_XLA_FLAGS={os.environ.get('TF_XLA_FLAGS', '')}"
        )


def thinned(batch: Any, length: int) -> Any:
    """With evenly spaced tokens of each row, so that every packed text keeps some.

    It is no longer text, but both sides of the check get the same, and its indexes are in range.
    """
    whole, fields = batch[0].shape[-1], {}
    for name, x in batch._asdict().items():
        is_by_token = name != "targets" or (x.shape[1:] == (whole,) and x.dtype.kind == "i")
        stride = max(1, x.shape[-1] // length) if is_by_token else 1
        x = x[..., : length * stride : stride] if is_by_token else x
        if name.endswith("position_ids"):
            x = x // stride
        elif name.endswith(("_positions", "owners")) or (name == "targets" and x.ndim == 3):
            x = np.minimum(x // (whole // length), length - 1)  # the last are an answer's ends
        fields[name] = x
    return batch._replace(**fields)


def _random_weights(shapes: Shapes, seed: int) -> Weights:
    rng, weights = np.random.default_rng(seed), {}
    for name, (shape, role) in shapes.items():
        deviation = 0.1 if role == "vectors" else _GAIN / math.sqrt(math.prod(shape[1:]))
        is_gain = role == "vectors" and name.endswith("weight")  # of a norm
        weights[name] = (rng.random(shape, np.float32) - 0.5) * (12**0.5 * deviation) + is_gain
    return weights
