"""The pretraining task: its two losses, and their held-out evaluation."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config.resolved import Training
from bertpre.dataset.batches import Batch, Batches
from bertpre.model import layers
from bertpre.model.dropout import Key
from bertpre.model.encoder import Tokens
from bertpre.model.pretraining import PretrainingModel
from bertpre.model.vocabulary_loss import Candidates, Sampler
from bertpre.pretrained.bert import Weights

_FIRST_BATCHES = 4


def pretraining_sums(
    model: PretrainingModel, batch: Batch, key: Key = None, among: Candidates | None = None
) -> dict[str, tf.Tensor]:
    """Of cross-entropy and of correct predictions, over real targets."""
    masked, nsp_logits = model.encode(
        Tokens(*batch[:4]), batch.mlm_positions, batch.cls_positions, key
    )
    targets, mlm_weights, labels, nsp_weights = (
        tf.reshape(x, [-1])
        for x in (batch.mlm_targets, batch.mlm_weights, batch.nsp_labels, batch.nsp_weights)
    )
    mlm_losses, mlm_hits = model.mlm_loss(masked, targets, among)
    nsp_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, nsp_logits)
    nsp_hits = tf.cast(tf.argmax(nsp_logits, 1, tf.int32) == labels, tf.float32)
    return {
        "mlm_loss": tf.reduce_sum(mlm_losses * mlm_weights),
        "mlm_accuracy": tf.reduce_sum(mlm_hits * mlm_weights),
        "nsp_loss": tf.reduce_sum(nsp_losses * nsp_weights),
        "nsp_accuracy": tf.reduce_sum(nsp_hits * nsp_weights),
    }


def pretraining_counts(batch: Batch) -> dict[str, tf.Tensor]:
    targets, pairs = tf.reduce_sum(batch.mlm_weights), tf.reduce_sum(batch.nsp_weights)
    return {
        "mlm_loss": targets,
        "mlm_accuracy": targets,
        "nsp_loss": pairs,
        "nsp_accuracy": pairs,
        "tokens": tf.reduce_sum(tf.cast(batch.sequence_ids > 0, tf.float32)),
    }


def mean_metrics(measured: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> dict[str, Any]:
    """From each batch's sums and counts."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for sums, counts in measured:
        for name, value in sums.items():
            totals[name] += [value.numpy(), counts[name].numpy()]
    return {name: float(x / count) if count else None for name, (x, count) in totals.items()}


class Evaluator:
    """Means over batches of one shape. A metric with no targets, as NSP under `mlm`, is None."""

    def __init__(self, model: PretrainingModel) -> None:
        self._measure = tf.function(
            lambda batch: (pretraining_sums(model, batch), pretraining_counts(batch)),
            jit_compile=True,
            autograph=False,
        )

    def __call__(self, batches: Iterable[Batch]) -> dict[str, Any]:
        return mean_metrics(map(self._measure, batches))


class PretrainingTask:
    metrics: Sequence[str] = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")
    score_name = "mlm_loss"
    higher_is_better = couples_examples = False

    def __init__(
        self,
        model: PretrainingModel,
        train: Batches,
        heldout: Batches,
        log_frequencies: np.ndarray,
        config: Training,
        nsp_weight: float = 1.0,
        softmax_samples: int = 0,
    ) -> None:
        self.model: layers.Module = model
        self.loss_weights: Mapping[str, float] = {"mlm_loss": 1.0, "nsp_loss": nsp_weight}
        self._train, self._batch_size = train, config.train_batch_size
        self.steps_in_epoch = train.epochs.rows_in_epoch / self._batch_size
        is_sampled = 0 < softmax_samples < len(log_frequencies)
        self._sampler = Sampler(log_frequencies, softmax_samples) if is_sampled else None
        self._seed = config.random_seed
        self._evaluator = Evaluator(model)
        self.heldout = list(heldout.one_pass(config.eval_batch_size, config.max_eval_sequences))
        self._log_frequencies = log_frequencies
        self.is_new = False  # then its first evaluation is only a glance

    def parameters(self) -> dict[str, layers.Parameter]:
        return layers.parameters(self.model)

    def get_weights(self) -> Weights:
        return layers.get_weights(self.model)

    def set_weights(self, weights: Weights) -> None:
        layers.set_weights(self.model, weights)

    def batch(self, step: int, first: int, count: int) -> Batch:
        return self._train.rows(step * self._batch_size + first, count)

    def counts(self, batch: Batch) -> dict[str, tf.Tensor]:
        return pretraining_counts(batch)

    def sums(self, batch: Batch, key: Key, step: tf.Tensor) -> dict[str, tf.Tensor]:
        among = self._sampler(self._seed, step) if self._sampler else None
        return pretraining_sums(self.model, batch, key, among)

    def evaluate(self) -> dict[str, Any]:
        batches, self.is_new = self.heldout[: _FIRST_BATCHES if self.is_new else None], False
        targets = np.concatenate([x.mlm_targets[x.mlm_weights > 0] for x in batches])
        baseline = float(-self._log_frequencies[targets].mean())
        return self._evaluator(batches) | {"frequency_loss": baseline}
