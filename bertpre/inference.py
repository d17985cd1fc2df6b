"""A trained model put to use: filling masks, embedding, predicting and evaluating."""

import contextlib
import copy
import functools
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bertpre.config import CorpusConfig, ReadingConfig
from bertpre.config.sections import TrainingConfig
from bertpre.config.setting import settings_of
from bertpre.corpus.memory import write_json_lines
from bertpre.dataset.batches import evaluation_batches
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.sequences import Encoding
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.export.keras_twin import keras_twin
from bertpre.model import loading
from bertpre.model.encoder import Tokens
from bertpre.model.heads import Features, PoolingHead
from bertpre.model.runner import Runner
from bertpre.pretrained.handle import PretrainedModel
from bertpre.progress import Progress
from bertpre.tasks import Task, embedding_task, inputs, scoring, task_of
from bertpre.tasks.base import Row
from bertpre.tasks.pretraining import Evaluator
from bertpre.tasks.trained_on import overlap_with_training
from bertpre.training.graphs import graphs_freed

log = logging.getLogger(__name__)

_PRETRAINING_BATCH_SIZE = settings_of(TrainingConfig)["eval_batch_size"].default
_ROWS_DECODED_AT_ONCE = 256  # as dicts, the outputs take a hundred times their memory


class Guess(NamedTuple):
    piece: str
    probability: float
    id: int


class Model:
    """A model and its tokenizer. Get one from `bertpre.load`.

    `texts` is one text, an iterable of texts or of dicts, a pandas or Polars DataFrame, an Arrow
    table or a Hugging Face dataset. Of a table, the columns that the model was trained on are read,
    unless `text_column` names others.
    """

    def __init__(self, pretrained: PretrainedModel) -> None:
        self._pretrained = pretrained
        self._length: int | None = None  # in place of the model's own
        self._embedders: dict[tuple[str | None, int], Runner] = {}

    def encode(self, text: str) -> list[int]:
        """The ids that transformers gives, with `[CLS]` and `[SEP]`."""
        special = self._pretrained.tokenizer.special
        return [special.cls, *self._pretrained.tokenizer.encode(text), special.sep]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pretrained.tokenizer.decode(ids)

    def tokenize(self, texts: Any, second_texts: Any = None) -> dict[str, np.ndarray]:
        """Padded `input_ids`, `attention_mask` and, if the model has segments, `token_type_ids`,
        cut to the model's length."""
        found = inputs.from_memory(texts, second_texts, usual_columns=self._text_columns)
        by_column = zip(*(part.texts for part in found.parts), strict=True)
        sequences = self._encoding().cut([[x for part in y for x in part] for y in by_column])
        batch = sequences.inputs(np.arange(len(sequences)), sequences.lengths.max())
        arrays = (batch.token_ids, batch.sequence_ids, batch.type_ids)
        return dict(zip(self._pretrained.config.input_names, arrays, strict=False))

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Guess]]:
        """For each `[MASK]` in the text, the likeliest tokens."""
        tokenizer, ids = self._pretrained.tokenizer, np.array([self.encode(text)], np.int32)
        masks = np.flatnonzero(ids[0] == tokenizer.special.mask)[None].astype(np.int32)
        if not masks.size:
            raise UserError(f"The text has no {tokenizer.tokens[tokenizer.special.mask]} to fill.")
        if ids.size > self._pretrained.max_length:
            raise UserError(
                f"The text has {ids.size} tokens, and the model takes "
                f"{self._pretrained.max_length}. Shorten it."
            )
        tokens = Tokens.padded(ids, np.ones_like(ids), np.zeros_like(ids))
        logits = self._pretraining_model(tokens, masks, masks[:, :1]).mlm
        return [
            [
                Guess(tokenizer.tokens[i], float(probabilities[i]), int(i))
                for i in np.argsort(-probabilities[: len(tokenizer)])[:top_k]
            ]
            for probabilities in tf.nn.softmax(logits).numpy()
        ]

    def embed(
        self,
        texts: Any,
        pooling: str | None = None,
        layer: int = -1,
        *,
        text_column: str | None = None,
    ) -> np.ndarray:
        """[texts, hidden] The state of `[CLS]` ("cls"), the "mean" over a text's tokens, or the
        vector that the "model" was trained to give.

        By default it is "model" after `--task=embedding`, and otherwise "mean". Layer 0 is the
        embeddings, and -1 the last. Two columns of a table are joined into one text.
        """
        found = inputs.from_memory(texts, None, text_column, usual_columns=self._text_columns)
        return np.concatenate(list(self._embed_parts(found, pooling, layer)))

    def _embed_parts(
        self, found: inputs.Inputs, pooling: str | None, layer: int
    ) -> Iterator[np.ndarray]:
        pretrained, layers = self._pretrained, self._pretrained.config.num_hidden_layers
        if not -layers - 1 <= layer <= layers:
            raise UserError(
                f"--layer={layer} must be from 0 to {layers}, or negative from the end."
            )
        if pooling not in (None, "mean", "cls", "model"):
            raise UserError(f"--pooling={pooling} must be mean, cls or model.")
        if pooling is None and pretrained.task and pretrained.sentence_options:
            pooling = "model"
        if (pooling, layer) not in self._embedders:
            self._embedders[pooling, layer] = self._embedder(pooling, layer)
        runner = self._embedders[pooling, layer]
        for part in _with_progress(found, runner, "Embedding"):
            yield runner(runner.encoding.cut([list(map(" ".join, zip(*part.texts, strict=True)))]))

    def _embedder(self, pooling: str | None, layer: int) -> Runner:
        pretrained, length = self._pretrained, self._pretrained.max_length
        options: dict[str, Any] = {"pooling": pooling or "mean", "normalize": False}
        if pooling == "model":
            options, length = embedding_task(pretrained).spec.options, pretrained.embedding_length
        own = pretrained.sentence_options, pretrained.embedding_length
        if not pooling and pretrained.sentence_options and (options, length) != own:
            log.warning(
                "%s states another pooling, normalization or length than this plain mean. "
                "For its own vectors, give --pooling=model.", pretrained.name,
            )  # fmt: skip
        head = PoolingHead(pretrained.config, options["pooling"], options["normalize"], "float32")
        encoder = self._encoder

        def pooled(tokens: Tokens) -> tf.Tensor:
            states = encoder(tokens).hidden_states[layer]
            return head.logits(Features(states, None, tokens.sequence_ids), lambda x: x)

        return Runner(pooled, self._encoding(length), name=pretrained.name)

    def predict(
        self, texts: Any, second_texts: Any = None, *, text_column: str | None = None
    ) -> list[dict[str, Any]]:
        """For a fine-tuned model: each text's `prediction`, and each `probability_LABEL`.

        Tagging gives `entities`. For answers, give the questions and then their contexts.
        """
        found = inputs.from_memory(texts, second_texts, text_column, self._task)
        return [row for _, added in self._predict_parts(found) for row in added]

    def _predict_parts(self, found: inputs.Inputs) -> Iterator[tuple[list[Row], list[Row]]]:
        """Some rows of the input at a time, with their predictions."""
        task, trained_on = self._task, len(self._task.spec.text_columns)
        for part in _with_progress(found, self._runner, "Predicting"):
            if trained_on and trained_on != len(part.texts):
                what = "pairs: give" if trained_on == 2 else "single texts: leave out"
                raise UserError(f"{self._pretrained.name} was trained on {what} `second_texts`.")
            predictions = task.predict(self._runner, part.texts)
            for start in range(0, len(predictions), _ROWS_DECODED_AT_ONCE):
                some = slice(start, start + _ROWS_DECODED_AT_ONCE)
                yield part.rows[some], task.decode(predictions[some])

    def evaluate(
        self, data: Any, *, text_column: str | None = None, label_column: str | None = None
    ) -> dict[str, Any]:
        """What `bertpre evaluate --json` prints: a fine-tuned model's scores on a labelled table,
        or a pretrained model's on texts."""
        with _as_file([data] if isinstance(data, str) else data) as path:
            if not scored_task(self._pretrained):
                corpus = CorpusConfig(input_file=(str(path),), text_column=text_column)
                with graphs_freed():
                    metrics = evaluate(self._pretrained, corpus, None, _PRETRAINING_BATCH_SIZE)
                return {name: value for name, value in metrics.items() if name != "corpus"}
            scores = self._evaluate(
                path, ReadingConfig(text_column=text_column), label_column or ""
            )
        for mistake in scores["mistakes"]:
            mistake["where"] = _in_memory(mistake["where"], path)
        return scores

    @property
    def _text_columns(self) -> list[str]:
        return self._pretrained.task.text_columns if self._pretrained.task else []

    def _evaluate(self, path: Path, reading: ReadingConfig, label_column: str) -> dict[str, Any]:
        task = copy.deepcopy(self._task)  # reading may set its options, for this file alone
        data = task.read(path, reading, "input_file", label_column)
        found = task.predict_labelled(self._runner, data)
        overlap = overlap_with_training(self._pretrained.name, task, found, data)
        return scoring.evaluation(task, found, data) | overlap

    def keras_encoder(self) -> keras.Model:
        """A new, trainable Keras model from `tokenize`'s inputs to `last_hidden_state` and, if the
        model has a pooler, `pooler_output`. It has dropout when training."""
        return keras_twin(self._pretrained, with_head=False)

    def _encoding(self, length: int | None = None) -> Encoding:
        return Encoding(
            self._pretrained.tokenizer, length or self._length or self._pretrained.max_length
        )

    @functools.cached_property
    def _pretraining_model(self) -> Any:
        return loading.load_pretraining_model(self._pretrained)

    @functools.cached_property
    def _encoder(self) -> Any:
        return loading.load_encoder(self._pretrained)

    @functools.cached_property
    def _task(self) -> Task:
        if task := task_of(self._pretrained):
            return task
        name = self._pretrained.name
        raise UserError(f"{name} has no task head. Train one with `bertpre finetune`.")

    @functools.cached_property
    def _runner(self) -> Runner:
        pretrained = self._pretrained
        encoding = self._encoding(self._length or pretrained.embedding_length)
        return Runner(self._task.load_model(pretrained), encoding, name=pretrained.name)


def _with_progress(found: inputs.Inputs, runner: Runner, label: str) -> Iterator[inputs.Part]:
    """A large model takes minutes over one part, so the bar moves with the runner's batches."""
    done = size = 0

    def show(fraction: float) -> None:
        rows = done + int(fraction * size)
        progress.update(rows / found.rows if found.rows else 0.0, f"{rows:,} rows")

    with Progress(label) as progress, runner.reporting(show), runner.encoding.counting_cuts():
        for part in found.parts:
            size = len(part.texts[0])
            yield part
            done += size


@contextlib.contextmanager
def _as_file(data: Any) -> Iterator[Path]:
    """So that data in memory gets the readers, and the checks, of every task's files."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "data.jsonl")).open("wb") as file:
            write_json_lines(data, "data", file)
        try:
            yield path
        except UserError as error:
            raise UserError(_in_memory(str(error), path)) from None


def _in_memory(message: str, path: Path) -> str:
    return message.replace(f"{path}, line", "`data`, row").replace(str(path), "`data`")


def scored_task(pretrained: PretrainedModel) -> Task | None:
    """None for a model that is scored by masked LM."""
    is_tuned = pretrained.task or "mlm_bias" not in pretrained.weights
    return task_of(pretrained) if is_tuned else None


def evaluate_labelled(
    pretrained: PretrainedModel,
    path: Path,
    reading: ReadingConfig,
    label_column: str,
    length: int | None,
) -> dict[str, Any]:
    """The scores of results.json, for a fine-tuned model."""
    _check_length(pretrained, length)
    model = Model(pretrained)
    model._length = length
    return model._evaluate(path, reading, label_column)


def _check_length(pretrained: PretrainedModel, length: int | None) -> None:
    if length and length > pretrained.config.max_position_embeddings:
        raise UserError(
            f"--max_seq_length={length} is beyond the position table's "
            f"{pretrained.config.max_position_embeddings} rows. Shorten it."
        )


def evaluate(
    pretrained: PretrainedModel, corpus: CorpusConfig, length: int | None, batch_size: int
) -> dict[str, Any]:
    """MLM and NSP metrics over all of a corpus, with 15% of tokens masked by a fixed seed."""
    _check_length(pretrained, length)
    evaluator = Evaluator(loading.load_pretraining_model(pretrained))
    with tempfile.TemporaryDirectory() as scratch:
        prepare_store(corpus, pretrained.tokenizer, Path(scratch, "data"), {}, hold_out=False)
        store = open_store(Path(scratch, "data"))
        batches = evaluation_batches(
            store.train, pretrained.tokenizer, pretrained.objective, length or pretrained.max_length
        )
        metrics = evaluator(batches.one_pass(batch_size))
    if not pretrained.weights.keys() >= {"nsp.weight", "encoder.pooler.weight"}:
        metrics |= {"nsp_loss": None, "nsp_accuracy": None}
    return metrics | {"tokens": len(store.train.tokens), "corpus": store.record["corpus"]}
