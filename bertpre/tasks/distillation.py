"""Distillation: a cut-down encoder learns to give the full model's last hidden states."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from bertpre.config.resolved import Training
from bertpre.dataset.batches import Batches
from bertpre.dataset.respelling import PairedBatch, Respeller
from bertpre.model import layers
from bertpre.model.dropout import Key
from bertpre.model.encoder import Encoder, Tokens
from bertpre.model.initialization import TOKEN_TABLE
from bertpre.pretrained.bert import Weights
from bertpre.tasks.pretraining import mean_metrics


def _means(states: tf.Tensor, groups: tf.Tensor, count: int) -> tf.Tensor:
    """[batch, count, hidden] Of `states` by their `groups` [batch, length]; -1 is in none."""
    members = tf.one_hot(groups, count)  # [batch, length, count]
    sizes = tf.maximum(tf.reduce_sum(members, axis=1), 1.0)
    return tf.matmul(members, states, transpose_a=True) / sizes[..., None]


def distillation_sums(
    student: Encoder, teacher: Encoder, batch: PairedBatch, pools_cls: bool, key: Key = None
) -> dict[str, tf.Tensor]:
    """Of the squared error by token and by text, and of the cosine of the two text vectors."""
    own = Tokens(*batch[:4])
    theirs = Tokens(
        batch.teacher_ids,
        tf.zeros_like(batch.teacher_ids),
        batch.teacher_position_ids,
        batch.teacher_sequence_ids,
    )
    states = tf.cast(student(own, key=key).hidden_states[-1], tf.float32)
    targets = tf.stop_gradient(tf.cast(teacher(theirs).hidden_states[-1], tf.float32))

    def pooled(x: tf.Tensor, tokens: Tokens) -> tf.Tensor:
        texts = tokens.sequence_ids - 1
        if pools_cls:
            texts = tf.where(tokens.position_ids == 0, texts, -1)
        return _means(x, texts, batch.text_weights.shape[1])  # [batch, slots, hidden]

    owners = tf.where(theirs.sequence_ids > 0, batch.owners, -1)
    by_token = _means(targets, owners, batch.token_ids.shape[1])  # [batch, length, hidden]
    vectors, wanted = pooled(states, own), pooled(targets, theirs)
    token_errors = tf.reduce_mean(tf.square(states - by_token), axis=-1)
    text_errors = tf.reduce_mean(tf.square(vectors - wanted), axis=-1)
    cosines = tf.reduce_sum(tf.nn.l2_normalize(vectors, -1) * tf.nn.l2_normalize(wanted, -1), -1)
    return {
        "distillation_loss": tf.reduce_sum(token_errors * batch.token_weights),
        "pooled_loss": tf.reduce_sum(text_errors * batch.text_weights),
        "teacher_cosine": tf.reduce_sum(cosines * batch.text_weights),
    }


class DistillationTask:
    metrics: Sequence[str] = ("distillation_loss", "pooled_loss", "teacher_cosine")
    score_name = "distillation_loss"
    higher_is_better = couples_examples = False

    def __init__(
        self,
        model: layers.Module,
        teacher: Encoder,
        respell: Respeller,
        train: Batches,
        heldout: Batches,
        config: Training,
        trains_tokens: bool,
        pools_cls: bool,
    ) -> None:
        self.model, self._teacher, self._respell = model, teacher, respell
        self.loss_weights: Mapping[str, float] = {"distillation_loss": 1.0, "pooled_loss": 1.0}
        self._train, self._batch_size = train, config.train_batch_size
        self._trains_tokens, self._pools_cls = trains_tokens, pools_cls
        self.steps_in_epoch = train.epochs.rows_in_epoch / self._batch_size
        batches = heldout.one_pass(config.eval_batch_size, config.max_eval_sequences)
        self._heldout = [respell(batch) for batch in batches]
        self._measure = tf.function(
            lambda batch: (self.sums(batch, None, None), self.counts(batch)),
            jit_compile=True,
            autograph=False,
        )

    def parameters(self) -> dict[str, layers.Parameter]:
        """The pooler and the heads have no loss here, and stay as they were."""
        return {
            name: parameter
            for name, parameter in layers.parameters(self.model).items()
            if name.startswith(("encoder.embeddings", "encoder.layers"))
            and (self._trains_tokens or name != TOKEN_TABLE)
        }

    def get_weights(self) -> Weights:
        return layers.get_weights(self.model)

    def set_weights(self, weights: Weights) -> None:
        layers.set_weights(self.model, weights)

    def batch(self, step: int, first: int, count: int) -> PairedBatch:
        return self._respell(self._train.rows(step * self._batch_size + first, count))

    def counts(self, batch: PairedBatch) -> dict[str, tf.Tensor]:
        texts = tf.reduce_sum(batch.text_weights)
        return {
            "distillation_loss": tf.reduce_sum(batch.token_weights),
            "pooled_loss": texts,
            "teacher_cosine": texts,
            "tokens": tf.reduce_sum(tf.cast(batch.sequence_ids > 0, tf.float32)),
        }

    def sums(self, batch: PairedBatch, key: Key, step: tf.Tensor) -> dict[str, tf.Tensor]:
        return distillation_sums(self.model.encoder, self._teacher, batch, self._pools_cls, key)

    def evaluate(self) -> dict[str, Any]:
        return mean_metrics(map(self._measure, self._heldout))
