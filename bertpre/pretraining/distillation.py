"""Distillation: a cut-down encoder learns to give the full model's last hidden states."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
import tensorflow as tf

from bertpre import storage
from bertpre.adapt import extends, spellings
from bertpre.config import Config
from bertpre.config.resolve import Resolved
from bertpre.dataset.batches import Batches, PretrainingBatch
from bertpre.dataset.store import Store
from bertpre.errors import UserError
from bertpre.models import architecture_from_record
from bertpre.models.architecture import ENCODER, Architecture, Array, Tokens, Weights
from bertpre.models.heads import StatesHead
from bertpre.models.tensorflow_ops import Key, Network, Parameter, TensorFlowOps
from bertpre.pretrained import PretrainedModel
from bertpre.pretraining.objective import CorpusObjective
from bertpre.runner import mean_metrics
from bertpre.train.devices import Devices
from bertpre.train.optimizers import Tensors
from bertpre.vocab import Tokenizer

FORMAT_VERSION = 1
_WEIGHTS, _SPELLINGS = "model.safetensors", "spellings.safetensors"
_SPARE_ROOM = 1.25  # for a row whose spelling is longer than usual


@dataclasses.dataclass(frozen=True)
class Teacher:
    """The full encoder. Its token table has only the rows that the run's text needs.

    The run keeps this copy, so that it resumes without the starting model.
    """

    architecture: Architecture
    weights: Weights
    spelling_rows: np.ndarray  # the rows that spell each of the student's tokens, end to end
    spelling_lengths: np.ndarray  # [the student's vocabulary]
    shares_tokens: bool  # with the student, whose token table then needs no training
    lends_mlm_head: bool  # which fits the student too, since it reads the same states
    prompt: Sequence[int] = ()  # an embedding model's, in the student's tokens

    def save(self, folder: Path) -> str:
        """Returns the hash of its weights."""
        if folder.exists() and not (folder / storage.RECORD).exists():
            raise UserError(
                f"{folder} is where this run keeps its teacher, but it holds something else. "
                "Move it, or choose another --output_dir."
            )
        with storage.new_folder(folder) as building:
            safetensors.numpy.save_file(self.weights, building / _WEIGHTS)
            spellings = {"rows": self.spelling_rows, "lengths": self.spelling_lengths}
            safetensors.numpy.save_file(spellings, building / _SPELLINGS)
            fields = {
                "model": self.architecture.to_record(),
                "shares_tokens": self.shares_tokens,
                "lends_mlm_head": self.lends_mlm_head,
                "prompt": list(self.prompt),
            }
            return storage.seal(building, FORMAT_VERSION, fields)[_WEIGHTS]

    @classmethod
    def read(cls, folder: Path, weights_sha256: str) -> Self:
        fix = "The run distils from it, so restore it to train further, or use a new --output_dir."
        record = storage.read_record(folder / storage.RECORD, FORMAT_VERSION, fix)
        storage.check_files(folder, record["files"] | {_WEIGHTS: weights_sha256}, fix)
        spellings = safetensors.numpy.load_file(folder / _SPELLINGS)
        return cls(
            architecture_from_record(record["model"]),
            safetensors.numpy.load_file(folder / _WEIGHTS),
            spellings["rows"],
            spellings["lengths"],
            record["shares_tokens"],
            record["lends_mlm_head"],
            record.get("prompt", ()),
        )


def teacher_of(start: PretrainedModel, tokenizer: Tokenizer, store: Store) -> Teacher:
    """For a student with this tokenizer and this text."""
    model = start.architecture
    is_used = store.counts > 0
    is_used[store.heldout.tokens] = True
    prompt = tokenizer.encode_texts([start.prompt.rstrip()]).ids.tolist()
    is_used[[*tokenizer.special, *prompt]] = True
    spelled = [x if is_used[i] else [] for i, x in enumerate(spellings(start.tokenizer, tokenizer))]
    old_ids, rows = np.unique([i for ids in spelled for i in ids], return_inverse=True)
    weights = start.weights_for(model.encoder_shapes())
    weights[model.token_table] = weights[model.token_table][old_ids]
    shares_tokens = len(tokenizer) == len(start.tokenizer) and extends(tokenizer, start.tokenizer)
    return Teacher(
        dataclasses.replace(model, vocab_size=len(old_ids)),
        weights,
        rows.astype(np.int32),
        np.array([len(ids) for ids in spelled], np.int32),
        shares_tokens,
        lends_mlm_head=shares_tokens and start.has_mlm_head and not start.sentence_options,
        prompt=prompt,
    )


class PairedBatch(NamedTuple):
    """Each text in the student's tokens, and again in the teacher's."""

    # These four are as in `PretrainingBatch`, but with nothing masked.
    token_ids: np.ndarray  # [rows, length]
    type_ids: np.ndarray
    position_ids: np.ndarray
    sequence_ids: np.ndarray
    teacher_ids: np.ndarray  # [rows, teacher length]
    teacher_position_ids: np.ndarray  # [rows, teacher length]
    teacher_sequence_ids: np.ndarray  # [rows, teacher length] 0 is padding
    owners: np.ndarray  # [rows, teacher length] the column of the student's token that it spells
    token_weights: np.ndarray  # [rows, length] 1 where the teacher reads the token
    text_weights: np.ndarray  # [rows, length // 3] 1 for each packed text, of 3 tokens or more


def _unmasked(batch: PretrainingBatch, prompt: Sequence[int]) -> np.ndarray:
    """[rows, length] The prompt takes the place of each text's first tokens."""
    token_ids, positions = batch.token_ids.copy(), batch.position_ids
    row, slot = np.nonzero(batch.mlm_weights)
    token_ids[row, batch.mlm_positions[row, slot]] = batch.mlm_targets[row, slot]
    goes_on = (np.roll(positions, -1, axis=1) > positions) & (batch.sequence_ids > 0)  # no `[SEP]`
    is_prompt = goes_on & (positions > 0) & (positions <= len(prompt))
    token_ids[is_prompt] = np.array(prompt)[positions[is_prompt] - 1]
    return token_ids


class Respeller:
    def __init__(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        counts: np.ndarray,
        most_positions: int,
        prompt: Sequence[int] = (),
    ) -> None:
        """`ids` are the tokens' spellings, end to end; `lengths` and `counts` are [vocabulary]."""
        self._ids, self._lengths, self._starts = ids, lengths, lengths.cumsum() - lengths
        self._most_positions, self._prompt = most_positions, prompt
        usual = max(1.0, float(np.average(lengths, weights=counts)))
        self._stretch = _SPARE_ROOM * usual if lengths.max() > 1 else 1.0

    def __call__(self, batch: PretrainingBatch) -> PairedBatch:
        """A token whose spelling does not fit the teacher's row or positions has no weight."""
        token_ids = _unmasked(batch, self._prompt)
        rows, length = token_ids.shape
        teacher_length = math.ceil(self._stretch * length)
        sizes = self._lengths[token_ids] * (batch.sequence_ids > 0)  # [rows, length]
        starts = sizes.cumsum(axis=1) - sizes  # in the teacher's row
        text_starts = np.maximum.accumulate(np.where(batch.position_ids == 0, starts, 0), axis=1)
        positions = starts - text_starts
        sizes *= (starts + sizes <= teacher_length) & (positions + sizes <= self._most_positions)

        # One entry for each of the teacher's tokens, in reading order.
        owner = np.repeat(np.arange(rows * length), sizes.ravel())
        within = np.arange(len(owner)) - (sizes.cumsum() - sizes.ravel())[owner]
        at = np.divmod(owner, length)
        planes = np.zeros((4, rows, teacher_length), np.int32)
        planes[:, at[0], starts[at] + within] = [
            self._ids[self._starts[token_ids[at]] + within],
            positions[at] + within,
            batch.sequence_ids[at],
            at[1],
        ]
        has_text = np.zeros((rows, length // 3), bool)
        has_text[at[0], batch.sequence_ids[at] - 1] = True
        weights = (x.astype(np.float32) for x in (sizes > 0, has_text))
        return PairedBatch._make([token_ids, *batch[1:4], *planes, *weights])


def _means(states: tf.Tensor, groups: tf.Tensor, count: int) -> tf.Tensor:
    """[batch, count, hidden] Of `states` by their `groups` [batch, length]; -1 is in none."""
    rows = tf.shape(groups)[0]
    ids = tf.where(groups >= 0, groups + count * tf.range(rows)[:, None], -1)  # [batch, length]
    sums = tf.math.unsorted_segment_sum(states, ids, rows * count)  # [batch * count, hidden]
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(states[..., :1]), ids, rows * count)
    return tf.reshape(sums / tf.maximum(sizes, 1.0), [rows, count, states.shape[-1]])


def distillation_sums(
    student: Callable[[Tokens], Array],
    teacher: Callable[[Tokens], Array],
    batch: PairedBatch,
    pools_cls: bool,
) -> dict[str, tf.Tensor]:
    """Of the squared error by token and by text, and of the cosine of the two text vectors."""
    own = Tokens(*batch[:4])
    theirs = Tokens(
        batch.teacher_ids,
        tf.zeros_like(batch.teacher_ids),
        batch.teacher_position_ids,
        batch.teacher_sequence_ids,
    )
    states = student(own)
    targets = tf.stop_gradient(teacher(theirs))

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


class DistillationObjective(CorpusObjective):
    metrics = ("distillation_loss", "pooled_loss", "teacher_cosine")
    score_name = "distillation_loss"

    def __init__(
        self,
        resolved: Resolved[Config],
        devices: Devices,
        teacher: Teacher,
        train: Batches,
        heldout: Batches,
        counts: np.ndarray,
        pools_cls: bool,
    ) -> None:
        """`counts` [vocabulary] are those of the student's tokens in the text."""
        super().__init__(resolved.config.training, train, heldout)
        self._model = model = resolved.model
        self._train, self._pools_cls = train, pools_cls
        self.loss_weights = {"distillation_loss": 1.0, "pooled_loss": 1.0}

        # The pooler and the heads have no loss here, and stay as they were.
        self._trained = model.encoder_shapes()
        heads = model.pooler_shapes() if ENCODER in model.classes_with_pooler else {}
        shapes = self._trained | (model.pretraining_shapes() if teacher.lends_mlm_head else heads)
        if teacher.shares_tokens:
            del self._trained[model.token_table]
        full = teacher.architecture
        with devices.strategy.scope():
            self.network = Network(shapes, devices.precision, resolved.step.recompute)
            network = Network.of(full.encoder_shapes(), teacher.weights, devices.precision)
        self.teacher = network, full
        self._teacher = functools.partial(StatesHead(), TensorFlowOps(network), full)

        spellings = teacher.spelling_rows, teacher.spelling_lengths
        self._respell = Respeller(*spellings, counts, full.max_position_embeddings, teacher.prompt)
        self._measure = self.network.function(
            lambda _, batch: (self.sums(batch, None, None), self.counts(batch)), compiled=True
        )

    def parameters(self) -> dict[str, Parameter]:
        return {k: v for k, v in self.network.parameters().items() if k in self._trained}

    def rows(self, first: int, count: int) -> PairedBatch:
        return self._respell(self._train.rows(first, count))

    def counts(self, batch: PairedBatch) -> Tensors:
        tokens, texts = tf.reduce_sum(batch.token_weights), tf.reduce_sum(batch.text_weights)
        return {"distillation_loss": tokens, "pooled_loss": texts, "teacher_cosine": texts}

    def sums(self, batch: PairedBatch, key: Key, step: tf.Tensor) -> Tensors:
        student = functools.partial(StatesHead(), TensorFlowOps(self.network, key), self._model)
        return distillation_sums(student, self._teacher, batch, self._pools_cls)

    def scores(self, batches: list[PretrainingBatch]) -> dict[str, Any]:
        return mean_metrics(self._measure(self._respell(batch)) for batch in batches)
