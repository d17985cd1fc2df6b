"""What pretraining trains: its losses, and its initial weights."""

from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import Batches, PretrainingBatch, log_frequencies
from bertpre.dataset.store import Store
from bertpre.models import bert_init, modernbert_init
from bertpre.models.architecture import Weights
from bertpre.models.heads import pretraining_counts, pretraining_sums
from bertpre.models.kernels import Sampler
from bertpre.models.modernbert import ModernBert
from bertpre.models.tensorflow_ops import Key, Network, TensorFlowOps
from bertpre.runner import mean_metrics, measure_pretraining
from bertpre.train.devices import Devices
from bertpre.train.optimizers import GradientTransform, Tensors, freezing, training_first
from bertpre.train.step import Objective

_FIRST_BATCHES = 4
_METRICS = ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy")


class PretrainingObjective(Objective):
    """Masked LM and NSP."""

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
        self._model, self._train, self._is_new = resolved.model, train, is_new
        self.loss_weights = {"mlm_loss": 1.0, "nsp_loss": examples.nsp_loss_weight}
        self.steps_in_epoch = train.epochs.rows_in_epoch / self._config.train_batch_size
        with devices.strategy.scope():
            shapes = self._model.encoder_shapes() | self._model.pretraining_shapes()
            self.network = Network(shapes, devices.precision, resolved.step.recompute)
        is_sampled = 0 < examples.softmax_samples < len(log_frequencies)
        self._sampler = Sampler(log_frequencies, examples.softmax_samples) if is_sampled else None
        # The best guess among a sample of the vocabulary is right too often to be an accuracy.
        self.metrics = [x for x in _METRICS if not (is_sampled and x == "mlm_accuracy")]
        self._log_frequencies = log_frequencies
        self._measure = self.network.function(
            measure_pretraining(self._model), compiled=True, waits=False
        )
        batches = heldout.one_pass(self._config.eval_batch_size, self._config.max_eval_sequences)
        self.heldout = list(batches)

    def batch(self, step: int, first: int, count: int) -> PretrainingBatch:
        return self._train.rows(step * self._config.train_batch_size + first, count)

    def counts(self, batch: PretrainingBatch) -> Tensors:
        return pretraining_counts(TensorFlowOps(self.network), batch)

    def sums(self, batch: PretrainingBatch, key: Key, step: tf.Tensor) -> Tensors:
        among = self._sampler(self._config.random_seed, step) if self._sampler else None
        sums = pretraining_sums(TensorFlowOps(self.network, key, among), self._model, batch)
        return {name: sums[name] for name in self.metrics}

    def evaluate(self) -> dict[str, Any]:
        batches, self._is_new = self.heldout[: _FIRST_BATCHES if self._is_new else None], False
        targets = np.concatenate([x.mlm_targets[x.mlm_weights > 0] for x in batches])
        baseline = float(-self._log_frequencies[targets].mean())
        means = mean_metrics(map(self._measure, batches))
        return {name: means[name] for name in _METRICS} | {"frequency_loss": baseline}


def gradient_transform(
    resolved: Resolved[Config], has_new_tokens: bool
) -> GradientTransform | None:
    config, model = resolved.config, resolved.model
    if _matches_words(resolved):
        return freezing(bert_init.frozen_units(model), bert_init.FROZEN_STEPS)
    if has_new_tokens:
        # The new embeddings adapt to the layers, before the layers could adapt to rough ones.
        tables = (model.token_table, model.output_bias)
        return training_first(tables, config.optimization.num_warmup_steps)
    return None


def _matches_words(resolved: Resolved[Config]) -> bool:
    asked, objective = resolved.config.model, resolved.config.examples.objective
    is_new = asked.recipe == "fast" and not asked.init_checkpoint
    is_wanted = asked.word_matching and objective == "mlm_nsp"
    return is_new and is_wanted and bert_init.can_match_words(resolved.model)


def new_weights(resolved: Resolved[Config], store: Store) -> Weights:
    """For a run from scratch."""
    config, model, frequencies = resolved.config, resolved.model, log_frequencies(store.counts)
    shapes, seed = model.encoder_shapes() | model.pretraining_shapes(), config.training.random_seed
    is_classic, text = config.model.recipe == "classic", (store.train.tokens, store.counts)
    if isinstance(model, ModernBert):
        if is_classic:
            return modernbert_init.classic_weights(shapes, model, seed)
        weights = modernbert_init.local_attention_weights(shapes, model, frequencies, seed)
        if config.model.cooccurrence_init:
            modernbert_init.add_cooccurrence(weights, model, *text, seed)
        return weights
    if is_classic:
        return bert_init.classic_weights(shapes, model.initializer_range, seed)
    weights = bert_init.local_attention_weights(shapes, model, frequencies, seed)
    if config.model.cooccurrence_init:
        bert_init.add_cooccurrence(weights, model, *text, seed)
    if _matches_words(resolved):
        bert_init.add_word_matching(weights, model, frequencies)
    return weights
