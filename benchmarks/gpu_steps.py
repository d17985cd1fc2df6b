"""The two compiled functions of a real pretraining step, with arguments for them."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import Batches, log_frequencies
from bertpre.dataset.store import open_store
from bertpre.models.architecture import Weights
from bertpre.pretraining.initial import gradient_transform
from bertpre.pretraining.objective import PretrainingObjective
from bertpre.train.devices import Devices
from bertpre.train.step import TrainStep
from bertpre.vocab.files import read_tokenizer


class Step:
    def __init__(self, resolved: Resolved[Config], run: Path) -> None:
        """On the text of a prepared `run`, whose vocabulary may be smaller than the model's."""
        store, config = open_store(run / "data"), resolved.config
        devices = Devices(config.devices, tf.distribute.get_strategy())
        batches = Batches(store.train, read_tokenizer(run / "vocab"), config.examples, seed=1)
        counts = np.pad(store.counts, (0, resolved.model.vocab_size - len(store.counts)))
        self.objective = PretrainingObjective(
            resolved, devices, batches, batches, log_frequencies(counts)
        )
        self.objective.transform = gradient_transform(resolved, has_new_tokens=False)
        self.network = self.objective.network
        self._step = TrainStep(self.objective, devices, resolved)
        self.updater = self._step.updaters[0]
        self.updater.on_host = False

    def batch(self, step: int) -> Any:
        return self.objective.batch(step, 0, self._step.micro_batch_size)

    def gradient(self, fuses_attention: bool = False) -> Any:
        self.network.fuses_attention = fuses_attention
        self._step.split_into(self._step.micro_batches)  # which traces afresh
        return self._step.gradients

    def gradient_arguments(self) -> tuple[Any, ...]:
        batch, first = self.batch(0), tf.constant(0, tf.int64)
        scale = tf.identity(self.updater.loss_scale)
        return (
            batch._make(map(tf.constant, batch)),
            self.objective.counts(batch),
            scale,
            first,
            first,
        )

    def update_arguments(self) -> tuple[Any, ...]:
        return {k: tf.zeros(v.shape) for k, v in self.network.variables.items()}, tf.constant(1e-4)

    def updater_variables(self) -> list[tf.Variable]:
        return [*self.updater.slots().values(), self.updater.loss_scale, self.updater._good_steps]


def gradients_of(step: Step, weights: Weights) -> dict[str, np.ndarray]:
    """Of the first batch."""
    step.network.set_weights(weights)
    found, _ = step.gradient()(*step.gradient_arguments())
    return {name: x.numpy() / float(step.updater.loss_scale) for name, x in found.items()}
