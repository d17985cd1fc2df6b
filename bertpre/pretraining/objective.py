"""What pretraining trains: its losses, and their held-out values."""

import abc
import math
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import Config, TrainingConfig
from bertpre.config.resolve import Resolved
from bertpre.dataset.bags import BagBatch, Bags
from bertpre.dataset.batches import Batches, PretrainingBatch
from bertpre.models.architecture import BOW_HEAD, Shapes, dense_shapes
from bertpre.models.counts import rarity
from bertpre.models.heads import pretraining_counts, pretraining_sums, read_states
from bertpre.models.kernels import Sampler, product
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.pretraining.probing import Watcher
from bertpre.pretraining.sources import Sources, widen_alike
from bertpre.run.checkpoints import State
from bertpre.run.metrics import Record
from bertpre.run.mixture import weighted_mean
from bertpre.runner import mean_metrics, measure_pretraining
from bertpre.train.devices import Devices
from bertpre.train.optimizers import Tensors
from bertpre.train.step import Objective

_FIRST_BATCHES = 4
_METRICS = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")


class CorpusObjective(Objective):
    """What trains on a token store: its rows, and its held-out scores in all and by source."""

    def __init__(
        self, config: TrainingConfig, train: Batches, heldout: Batches, is_new: bool = False
    ) -> None:
        """The first evaluation of a model that `is_new` is only a glance."""
        self._config, self._is_new = config, is_new
        self.steps_in_epoch = train.epochs.rows_in_epoch / config.train_batch_size
        self.heldout = list(heldout.one_pass(config.eval_batch_size, config.max_eval_sequences))
        self.watcher: Watcher | None = None  # with --probe_file, on the chief
        self._sources: Sources | None = None
        self._by_source: list[list[PretrainingBatch]] = []

    def follow(self, sources: Sources) -> None:
        self._sources, self._by_source = sources, sources.heldout_of_each()
        if self._by_source:
            widen_alike([self.heldout, *self._by_source])

    @abc.abstractmethod
    def rows(self, first: int, count: int) -> Any:
        """A batch of these rows of the training text."""

    @abc.abstractmethod
    def scores(self, batches: list[PretrainingBatch]) -> Record: ...

    def batch(self, step: int, first: int, count: int) -> Any:
        if self._sources:
            self._sources.note(step)
        return self.rows(step * self._config.train_batch_size + first, count)

    def after_step(self, state: State) -> None:
        if self._sources:
            self._sources.count(state)

    @property
    def next_evaluation_share(self) -> float:  # type: ignore[override]
        return min(1.0, _FIRST_BATCHES / len(self.heldout)) if self._is_new else 1.0

    def warm_up(self) -> None:
        self.scores(self.heldout[:1])

    def evaluate(self) -> Record:
        scores = self._heldout_scores()
        return scores | self.watcher.scores(self.is_finished) if self.watcher else scores

    def _heldout_scores(self) -> Record:
        """Without --eval_file, a mixture's scores are its sources', by their weights."""
        share, self._is_new = self.next_evaluation_share, False

        def scores(batches: list[PretrainingBatch]) -> Record:
            return self.scores(batches[: math.ceil(share * len(batches) - 1e-9)]) if batches else {}

        if not (sources := self._sources) or not sources.shares:
            return scores(self.heldout)
        each = [scores(batches) for batches in self._by_source]
        mean = {} if sources.has_eval_file else weighted_mean(each, sources.shares)
        by_source = sources.records(each, self.score_name)
        return (mean or scores(self.heldout)) | {"by_source": by_source}


class PretrainingObjective(CorpusObjective):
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
        super().__init__(resolved.config.training, train, heldout, is_new)
        examples, self._model = resolved.config.examples, resolved.model
        self._train = Bags(train, log_frequencies) if examples.bow_loss_weight else train
        self.loss_weights = {"mlm_loss": 1.0, "nsp_loss": examples.nsp_loss_weight}
        with devices.strategy.scope():
            self.network = Network(_shapes(resolved), devices.precision, resolved.step.recompute)
        is_sampled = 0 < examples.softmax_samples < len(log_frequencies)
        self._sampler = Sampler(log_frequencies, examples.softmax_samples) if is_sampled else None
        # The best guess among a sample of the vocabulary is right too often to be an accuracy.
        self.metrics = [x for x in _METRICS if not (is_sampled and x == "mlm_accuracy")]
        if examples.bow_loss_weight:
            self.metrics = [*self.metrics, "bow_loss"]
            self.loss_weights = {**self.loss_weights, "bow_loss": examples.bow_loss_weight}
            self._bag_prior = tf.constant(log_frequencies + np.log(rarity(np.exp(log_frequencies))))
        self._log_frequencies = log_frequencies
        self._measure = self.network.function(
            measure_pretraining(self._model), compiled=True, waits=False
        )

    def rows(self, first: int, count: int) -> PretrainingBatch | BagBatch:
        return self._train.rows(first, count)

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

    def scores(self, batches: list[PretrainingBatch]) -> Record:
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
