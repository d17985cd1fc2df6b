"""An objective of two variables, on which a run takes a fraction of a second."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bertpre.config import DeviceConfig
from bertpre.models.architecture import Weight
from bertpre.models.tensorflow_ops import Network
from bertpre.train.devices import Devices, mirrored
from bertpre.train.step import Objective
from tests.helpers import resolved

SHAPES = {"slope": Weight((1, 1), "matrices"), "intercept": Weight((1,), "vectors")}
SETTINGS = {"train_batch_size": 8, "max_seq_length": 8, "num_train_steps": 40}
SETTINGS |= {"optimizer": "sgd", "learning_rate": 0.02, "num_warmup_steps": 0, "weight_decay": 0}
SETTINGS |= {"schedule": "constant", "max_grad_norm": 0}
SETTINGS |= {"log_steps": 5, "eval_steps": 20, "save_checkpoints_steps": 10}


class Points(NamedTuple):
    x: np.ndarray  # [batch, 8]
    sequence_ids: np.ndarray


def points(step):
    return np.random.default_rng(step).standard_normal((8, 8), np.float32)


class Line(Objective):
    """Fits y = 3x - 1 by least squares."""

    metrics, score_name, steps_in_epoch = ("loss",), "loss", 10

    def __init__(self, devices, bad_steps=(), scores=None):
        """The last row of each of `bad_steps` is infinite. `scores` replace the held-out losses."""
        with devices.strategy.scope():
            self.network = Network(SHAPES)
        self.loss_weights, self._bad_steps, self._scores = {"loss": 1.0}, bad_steps, scores

    def batch(self, step, first, count):
        x = points(step)
        x[-1] *= np.inf if step in self._bad_steps else 1
        return Points(x[first : first + count], np.ones((count, 8), np.int32))

    def sums(self, batch, key, step):
        slope, intercept = self.network.variables.values()
        errors = batch.x * slope + intercept - (3 * batch.x - 1)
        return {"loss": tf.reduce_sum(errors**2 * tf.cast(batch.sequence_ids, tf.float32))}

    def counts(self, batch):
        return {"loss": tf.cast(tf.reduce_sum(batch.sequence_ids), tf.float32)}

    def evaluate(self):
        slope, intercept = (x.item() for x in self.network.get_weights().values())
        distance = (slope - 3) ** 2 + (intercept + 1) ** 2
        return {"loss": next(self._scores) if self._scores else distance}


def by_hand(steps):
    """The weights after SGD with momentum on the batches of these steps."""
    weights, velocity = np.zeros(2), np.zeros(2)
    for x in map(points, steps):
        errors = weights[0] * x + weights[1] - (3 * x - 1)
        velocity = 0.9 * velocity - 0.02 * 2 * np.array([(errors * x).mean(), errors.mean()])
        weights += velocity
    return {"slope": weights[:1, None], "intercept": weights[1:]}


def line_settings(**settings):
    return resolved(**SETTINGS | settings)


def cpus(replicas=1, precision="auto"):
    strategy = mirrored(("CPU:0", "CPU:1")) if replicas == 2 else None
    return Devices(DeviceConfig(precision=precision), strategy)
