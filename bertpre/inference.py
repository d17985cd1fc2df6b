"""A trained model put to use: filling masks, embedding, predicting and evaluating."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import CorpusConfig
from bertpre.dataset.batches import evaluation_batches
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.export import building
from bertpre.export.keras_twin import keras_twin
from bertpre.export.saved import Saved
from bertpre.finetune.examples import Examples
from bertpre.finetune.predictions import predictions
from bertpre.finetune.task import run_on
from bertpre.model.encoder import Tokens
from bertpre.training.pretraining import Evaluator

_BATCH_SIZE = 32


class Guess(NamedTuple):
    piece: str
    probability: float
    id: int


class Model:
    """A model and its tokenizer. Get one from `bertpre.load`."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def encode(self, text: str) -> list[int]:
        """The ids that transformers gives, with `[CLS]` and `[SEP]`."""
        special = self._saved.tokenizer.special
        return [special.cls, *self._saved.tokenizer.encode(text), special.sep]

    def decode(self, ids: Sequence[int]) -> str:
        return self._saved.tokenizer.decode(ids)

    def tokenize(
        self, texts: Sequence[str], second_texts: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Padded `input_ids`, `attention_mask` and `token_type_ids`, cut to the model's length."""
        examples = self._examples(texts, second_texts)
        rows = examples.rows(np.arange(len(examples)), examples.lengths.max())
        return {
            "input_ids": rows.token_ids,
            "attention_mask": rows.sequence_ids,
            "token_type_ids": rows.type_ids,
        }

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Guess]]:
        """For each `[MASK]` in the text, the likeliest pieces."""
        tokenizer, ids = self._saved.tokenizer, np.array([self.encode(text)], np.int32)
        masks = np.flatnonzero(ids[0] == tokenizer.special.mask)[None].astype(np.int32)
        if not masks.size:
            raise UserError(f"The text has no {tokenizer.pieces[tokenizer.special.mask]} to fill.")
        if ids.size > self._saved.max_length:
            raise UserError(
                f"The text has {ids.size} tokens, and the model takes {self._saved.max_length}. "
                "Shorten it."
            )
        tokens = Tokens.padded(ids, np.ones_like(ids), np.zeros_like(ids))
        logits = self._pretraining_model(tokens, masks, masks[:, :1]).mlm
        return [
            [
                Guess(tokenizer.pieces[i], float(shares[i]), int(i))
                for i in np.argsort(-shares[: len(tokenizer)])[:top_k]
            ]
            for shares in tf.nn.softmax(logits).numpy()
        ]

    def embed(self, texts: Sequence[str], pooling: str = "mean", layer: int = -1) -> np.ndarray:
        """[texts, hidden] The state of `[CLS]` ("cls"), or the "mean" over a text's tokens.

        Layer 0 is the embeddings, and -1 the last.
        """
        layers = self._saved.shape.num_hidden_layers
        if not -layers - 1 <= layer <= layers:
            raise UserError(
                f"--layer={layer} must be from 0 to {layers}, or negative from the end."
            )
        if pooling not in ("mean", "cls"):
            raise UserError(f"--pooling={pooling} must be mean or cls.")

        def pooled(tokens: Tokens) -> tf.Tensor:
            states = self._encoder(tokens).hidden_states[layer]
            real = tf.cast(tokens.sequence_ids, tf.float32)[..., None]  # [batch, length, 1]
            mean = tf.reduce_sum(states * real, axis=1) / tf.reduce_sum(real, axis=1)
            return mean if pooling == "mean" else states[:, 0]

        return run_on(pooled)(self._examples(texts), np.arange(len(texts)), _BATCH_SIZE)

    def predict(
        self, texts: Sequence[str], second_texts: Sequence[str] | None = None
    ) -> list[dict[str, Any]]:
        """For a fine-tuned model: each text's `prediction`, and each `probability_LABEL`."""
        classify, head = self._classify, self._saved.task_head
        assert head  # or there would be no classifier
        logits = classify(self._examples(texts, second_texts), np.arange(len(texts)), _BATCH_SIZE)
        return predictions(logits, head)

    def keras_encoder(self) -> keras.Model:
        """A new, trainable Keras model from `tokenize`'s inputs to `last_hidden_state` and, if the
        model has a pooler, `pooler_output`. It has dropout when training."""
        return keras_twin(self._saved, with_head=False)

    def _examples(self, texts: Sequence[str], seconds: Sequence[str] | None = None) -> Examples:
        if isinstance(texts, str) or not len(texts):
            raise UserError("Give a list of one or more texts.")
        if seconds is not None and len(seconds) != len(texts):
            raise UserError(f"There are {len(texts)} texts, but {len(seconds)} second texts.")
        columns = [texts] if seconds is None else [texts, seconds]
        return Examples(columns, self._saved.tokenizer, self._saved.max_length)

    @functools.cached_property
    def _pretraining_model(self) -> Any:
        return building.build_pretraining_model(self._saved)

    @functools.cached_property
    def _encoder(self) -> Any:
        with tf.init_scope():
            return building.build_encoder(self._saved)

    @functools.cached_property
    def _classify(self) -> Any:
        return run_on(building.build_classifier(self._saved))


def evaluate(
    saved: Saved, corpus: CorpusConfig, length: int | None, batch_size: int
) -> dict[str, Any]:
    """MLM and NSP figures over all of a corpus, with 15% of tokens masked by a fixed seed."""
    if length and length > saved.shape.max_position_embeddings:
        raise UserError(
            f"--max_seq_length={length} is beyond the position table's "
            f"{saved.shape.max_position_embeddings} rows. Shorten it."
        )
    evaluator = Evaluator(building.build_pretraining_model(saved))
    with tempfile.TemporaryDirectory() as scratch:
        prepare_store(corpus, saved.tokenizer, Path(scratch, "data"), {}, hold_out=False)
        store = open_store(Path(scratch, "data"))
        batches = evaluation_batches(
            store.train, saved.tokenizer, saved.objective, length or saved.max_length
        )
        figures = evaluator(batches.one_pass(batch_size))
    if not saved.weights.keys() >= {"cls.seq_relationship.weight", "bert.pooler.dense.weight"}:
        figures |= {"nsp_loss": None, "nsp_accuracy": None}
    return figures | {"tokens": len(store.train.tokens), "corpus": store.record["corpus"]}
