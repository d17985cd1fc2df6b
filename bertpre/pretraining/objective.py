"""What pretraining trains: its losses, and their held-out values."""

from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.bags import BagBatch, Bags, rarity
from bertpre.dataset.batches import Batches, PretrainingBatch
from bertpre.models.architecture import BOW_HEAD, Shapes, dense_shapes
from bertpre.models.heads import pretraining_counts, pretraining_sums, read_states
from bertpre.models.kernels import Sampler, product
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.runner import mean_metrics, measure_pretraining
from bertpre.train.devices import Devices
from bertpre.train.optimizers import Tensors
from bertpre.train.step import Objective

_FIRST_BATCHES = 4
_METRICS = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")


class PretrainingObjective(Objective):
    """Masked LM, NSP and the bag-of-words loss."""

    score_name = "mlm_loss"

    def __init__(
        self,
        resolved: Resolved[Config],
        devices: Devices,
        train: Batches,
        heldout: Batches,
        log_frequencies: np.ndarray,
        is_new: bool = False,
    ) -> None:
        """The first evaluation of a model that `is_new` is only a glance."""
        examples, self._config = resolved.config.examples, resolved.config.training
        self._model, self._is_new = resolved.model, is_new
        self._train = Bags(train, log_frequencies) if examples.bow_loss_weight else train
        self.loss_weights = {"mlm_loss": 1.0, "nsp_loss": examples.nsp_loss_weight}
        self.steps_in_epoch = train.epochs.rows_in_epoch / self._config.train_batch_size
        with devices.strategy.scope():
            self.network = Network(_shapes(resolved), devices.precision, resolved.step.recompute)
        is_sampled = 0 < examples.softmax_samples < len(log_frequencies)
        self._sampler = Sampler(log_frequencies, examples.softmax_samples) if is_sampled else None
        # The best guess among a sample of the vocabulary is right too often to be an accuracy.
        self.metrics = [x for x in _METRICS if not (is_sampled and x == "mlm_accuracy")]
        if examples.bow_loss_weight:
            self.metrics = [*self.metrics, "bow_loss"]
            self.loss_weights = {**self.loss_weights, "bow_loss": examples.bow_loss_weight}
            self._bag_prior = tf.constant(log_frequencies + np.log(rarity(log_frequencies)))
        self._log_frequencies = log_frequencies
        self._measure = self.network.function(
            measure_pretraining(self._model), compiled=True, waits=False
        )
        batches = heldout.one_pass(self._config.eval_batch_size, self._config.max_eval_sequences)
        self.heldout = list(batches)

    def batch(self, step: int, first: int, count: int) -> PretrainingBatch | BagBatch:
        return self._train.rows(step * self._config.train_batch_size + first, count)

    def counts(self, batch: Any) -> Tensors:
        counts = pretraining_counts(TensorFlowOps(self.network), batch)
        if isinstance(batch, BagBatch):
            counts["bow_loss"] = tf.reduce_sum(batch.bag_weights)
        return counts

    def sums(self, batch: Any, key: Key, step: tf.Tensor) -> Tensors:
        among = self._sampler(self._config.random_seed, step) if self._sampler else None
        ops = TensorFlowOps(self.network, key, among)
        states = read_states(ops, self._model, batch)
        sums = pretraining_sums(ops, self._model, batch, states)
        if isinstance(batch, BagBatch):
            sums["bow_loss"] = self._bow_loss(ops, batch, states)
        return {name: sums[name] for name in self.metrics}

    def _bow_loss(self, ops: TensorFlowOps, batch: BagBatch, states: tf.Tensor) -> tf.Tensor:
        """A text's mean state goes through one matrix and the token table, to its bag's words.

        The mean is over its masked positions, which does as well as all, and costs no more states.
        """
        members = batch.bag_members[:, :, None]  # [batch, masks, 1]
        total = tf.reduce_sum(tf.cast(states[:, : members.shape[1]], tf.float32) * members, axis=1)
        vectors = ops.dense(BOW_HEAD, total / tf.maximum(tf.reduce_sum(members, axis=1), 1.0))
        table = self.network.variables[self._model.token_table]
        logits = product(vectors, table, transpose_b=True) + self._bag_prior
        own = tf.gather(tf.nn.log_softmax(logits), batch.bag_ids, batch_dims=1)
        return -tf.reduce_sum(own * batch.bag_weights)

    @property
    def next_evaluation_share(self) -> float:  # type: ignore[override]
        return min(1.0, _FIRST_BATCHES / len(self.heldout)) if self._is_new else 1.0

    def warm_up(self) -> None:
        self._measure(self.heldout[0])

    def evaluate(self) -> dict[str, Any]:
        batches, self._is_new = self.heldout[: _FIRST_BATCHES if self._is_new else None], False
        targets = np.concatenate([x.mlm_targets[x.mlm_weights > 0] for x in batches])
        baseline = float(-self._log_frequencies[targets].mean())
        means = mean_metrics(map(self._measure, batches))
        return {name: means[name] for name in _METRICS} | {"frequency_loss": baseline}


def _shapes(resolved: Resolved[Config]) -> Shapes:
    model = resolved.model
    shapes = model.encoder_shapes() | model.pretraining_shapes()
    if resolved.config.examples.bow_loss_weight:
        width = shapes[model.token_table].shape[1]
        shapes |= dense_shapes(BOW_HEAD, model.hidden_size, width, "heads", bias=False)
    return shapes
