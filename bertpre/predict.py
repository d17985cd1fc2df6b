"""A trained model put to use: filling masks, embedding, predicting and evaluating.

A short input is run in NumPy, and never imports TensorFlow.
"""

import copy
import dataclasses
import functools
import itertools
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bertpre.config import CorpusConfig, DeviceConfig
from bertpre.config.resolve import batch_tokens, check_length, untrained_length_warning
from bertpre.dataset.batches import EVALUATION_MASKING, evaluation_batches
from bertpre.dataset.prepare import prepare_store
from bertpre.dataset.sequences import Columns, Encoding, Sequences
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.models.architecture import Array, Ops, Shapes, Tokens
from bertpre.models.heads import Head, MaskedLmHead, PoolingHead
from bertpre.pretrained import PretrainedModel, prompt_of
from bertpre.progress import Progress
from bertpre.read.columns import Row, choose_text_columns, has_columns
from bertpre.read.records import items_of, write_json_lines
from bertpre.read.tables import Table
from bertpre.run import Run
from bertpre.run.metrics import counted
from bertpre.runner import (
    Placement,
    Runner,
    by_size_of_work,
    mean_metrics,
    measure_pretraining,
    token_probabilities,
)
from bertpre.tasks import split_of, task_of
from bertpre.tasks.base import Labelled, Metrics, Task, compare, evaluation, overlap

if TYPE_CHECKING:
    import keras

log = logging.getLogger(__name__)


_ROWS_DECODED_AT_ONCE = 256  # as dicts, the outputs take a hundred times their memory
_TEXTS_IN_A_PART = 4096
_LONGEST_PADDED = 512


class Guess(NamedTuple):
    piece: str
    probability: float
    id: int


class Part(NamedTuple):
    """Some of the rows that a model is run on."""

    rows: list[Row]  # as the input has them
    texts: Columns


class Model:
    """A model and its tokenizer. Get one from `bertpre.load`.

    `texts` is one text, an iterable of texts or of dicts, a pandas or Polars DataFrame, an Arrow
    table or a Hugging Face dataset. Of a table, the columns that the model was trained on are read,
    unless `text_column` names others.
    """

    def __init__(
        self,
        pretrained: PretrainedModel,
        start_tensorflow: Callable[[], object] | None = None,
        devices: DeviceConfig | None = None,
        max_seq_length: int | None = None,
    ) -> None:
        """`start_tensorflow` is called before a long input makes it import TensorFlow."""
        check_length(max_seq_length, pretrained)
        if warning := untrained_length_warning(max_seq_length, pretrained):
            log.warning("%s", warning)
        self._pretrained, self._length = pretrained, max_seq_length
        self._placement = _placement(devices or DeviceConfig(), start_tensorflow)
        self._runners: dict[tuple[Head, int], Runner] = {}
        if self._placement.insists:  # so that a missing GPU is named at once
            self._placement.start()

    def _runner(self, head: Head, length: int) -> Runner:
        """`length` is the model's own, for this use."""
        length = self._length or length
        if (head, length) not in self._runners:
            self._runners[head, length] = Runner.of(self._pretrained, head, length, self._placement)
        return self._runners[head, length]

    def _sequence(self, text: str) -> Sequences:
        tokenizer = self._pretrained.tokenizer
        return Sequences(tokenizer, tokenizer.encode_texts([text]))

    def encode(self, text: str) -> list[int]:
        """The ids that transformers gives, with `[CLS]` and `[SEP]`."""
        return self._sequence(text).ids.tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self._pretrained.tokenizer.decode(ids)

    def tokenize(self, texts: Any, second_texts: Any = None) -> dict[str, np.ndarray]:
        """Padded `input_ids`, `attention_mask` and, if the model has segments, `token_type_ids`,
        cut to the model's length. An embedding model's prompt comes first."""
        pretrained = self._pretrained
        parts, _ = _from_memory(texts, second_texts, None, self._untasked_parts)
        by_column = zip(*(part.texts for part in parts), strict=True)
        columns = [[text for part in column for text in part] for column in by_column]
        encoding = Encoding(pretrained.tokenizer, self._length or pretrained.embedding_length)
        sequences = encoding.cut(columns, pretrained.prompt)
        tokens = sequences.inputs(np.arange(len(sequences)), sequences.lengths.max())
        return tokens.for_transformers(pretrained.architecture.input_names)

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[Guess]]:
        """For each `[MASK]` in the text, the likeliest tokens."""
        pretrained, tokenizer = self._pretrained, self._pretrained.tokenizer
        runner, sequence = self._runner(MaskedLmHead(), pretrained.max_length), self._sequence(text)
        if not (is_mask := sequence.ids == tokenizer.special.mask).any():
            raise UserError(f"The text has no {tokenizer.tokens[tokenizer.special.mask]} to fill.")
        if len(sequence.ids) > runner.encoding.length:
            raise UserError(
                f"The text has {len(sequence.ids)} tokens, and the model takes "
                f"{runner.encoding.length}. Shorten it."
            )
        pieces = tokenizer.readable_tokens
        return [
            [Guess(pieces[i], float(row[i]), int(i)) for i in np.argsort(-row)[:top_k]]
            for row in token_probabilities(pretrained, runner(sequence)[0, is_mask])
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

        By default it is "model" for an embedding model, and otherwise "mean". Layer 0 is the
        embeddings, and -1 the last. Two columns of a table are joined into one text.
        """
        parts, rows = _from_memory(texts, None, text_column, self._untasked_parts)
        return np.concatenate(list(self._embed_parts(parts, rows, pooling, layer)))

    def _untasked_parts(self, table: Table) -> Iterator[Part]:
        trained_on = self._pretrained.task.text_columns if self._pretrained.task else []

        def choose(first: Table) -> list[str]:
            reads_those = has_columns(first, trained_on) and not first.config.text_column
            return choose_text_columns(first, [], trained_on if reads_those else ())

        return parts_of(table, choose, Table.texts)

    def _embed_parts(
        self, parts: Iterable[Part], rows: int, pooling: str | None, layer: int
    ) -> Iterator[np.ndarray]:
        pretrained, layers = self._pretrained, self._pretrained.architecture.num_hidden_layers
        if not -layers - 1 <= layer <= layers:
            raise UserError(
                f"--layer={layer} must be from 0 to {layers}, or negative from the end."
            )
        if pooling not in (None, "mean", "cls", "model"):
            raise UserError(f"--pooling={pooling} must be mean, cls or model.")
        options: dict[str, Any] = {"pooling": pooling or "mean"}
        length, depth = pretrained.max_length, layer % (layers + 1)
        if pooling == "model" or (not pooling and pretrained.sentence_options):
            pretrained.check_vectors()
            options, length = pretrained.sentence_options, pretrained.embedding_length
            if not options:
                raise UserError(f"{pretrained.name} states no pooling. Use --pooling=mean or cls.")
        head = PoolingHead.of(options, depth=None if depth == layers else depth)
        runner = self._runner(head, length)
        for part in _with_progress(parts, rows, runner, "Embedding"):
            texts = list(map(" ".join, zip(*part.texts, strict=True)))
            yield runner(runner.encoding.cut([texts], prompt_of(options)))

    def predict(
        self, texts: Any, second_texts: Any = None, *, text_column: str | None = None
    ) -> list[dict[str, Any]]:
        """For a fine-tuned model: each text's `prediction`, and each `probability_LABEL`.

        Tagging gives `entities`. For answers, give the questions and then their contexts.
        """
        parts, rows = _from_memory(texts, second_texts, text_column, self._task_parts)
        return [row for _, added in self._predict_parts(parts, rows) for row in added]

    def _task_parts(self, table: Table) -> Iterator[Part]:
        return parts_of(table, self._task.text_columns, self._task.texts)

    def _predict_parts(
        self, parts: Iterable[Part], rows: int
    ) -> Iterator[tuple[list[Row], list[Row]]]:
        """Some rows of the input at a time, with their predictions."""
        task, trained_on = self._task, len(self._task.spec.text_columns)
        runner = self._runner(task.head, self._pretrained.embedding_length)
        for part in _with_progress(parts, rows, runner, "Predicting"):
            if trained_on and trained_on != len(part.texts):
                what = "pairs: give" if trained_on == 2 else "single texts: leave out"
                raise UserError(f"{self._pretrained.name} was trained on {what} `second_texts`.")
            predictions = task.predict(runner, part.texts)
            for start in range(0, len(predictions), _ROWS_DECODED_AT_ONCE):
                some = slice(start, start + _ROWS_DECODED_AT_ONCE)
                yield part.rows[some], task.decode(predictions[some])

    def evaluate(
        self, data: Any, *, text_column: str | None = None, label_column: str | None = None
    ) -> dict[str, Any]:
        """What `bertpre evaluate --json` prints: a fine-tuned model's scores on a labelled table,
        or a pretrained model's on texts."""
        data = [data] if isinstance(data, str) else data
        if self._is_scored_on_labels:
            table = Table.of_items(items_of(data, "data"), "data", text_column)
            return self._score_table(table, label_column)
        with tempfile.TemporaryDirectory() as folder:  # a corpus is read more than once
            with (path := Path(folder, "data")).open("wb") as file:
                write_json_lines(data, "data", file)
            corpus = CorpusConfig("jsonl", "utf-8", text_column, input_file=(str(path),))
            metrics, _ = self._score_corpus(corpus)
        return metrics

    @property
    def _is_scored_on_labels(self) -> bool:
        """Otherwise it is scored by masked LM."""
        self._pretrained.check_vectors()
        is_tuned = self._pretrained.task or not self._pretrained.has_mlm_head
        return bool(is_tuned and task_of(self._pretrained))

    def _score_table(
        self, table: Table, label_column: str | None, most_rows: int | None = None
    ) -> Metrics:
        """The scores of results.json."""
        task = copy.deepcopy(self._task)  # reading may set its options, for this file alone
        runner = self._runner(task.head, self._pretrained.embedding_length)
        runner.most_rows = most_rows
        data = task.read(table, label_column or "")
        found = task.predict_labelled(runner, data)
        scores = evaluation(task, found, data)
        return scores | _against_its_run(self._pretrained.name, task, found, data)

    def _score_corpus(
        self, corpus: CorpusConfig, batch_size: int | None = None
    ) -> tuple[Metrics, dict[str, Any]]:
        """MLM and NSP over all of a corpus, with 15% masked by a fixed seed; and its facts."""
        pretrained = self._pretrained
        model, tokenizer = pretrained.architecture, pretrained.tokenizer
        pretrained.weights_for(MaskedLmHead().shapes(model))
        # Many a published BERT was saved without its NSP head.
        shapes = model.encoder_shapes() | model.pretraining_shapes()
        lacking = pretrained.missing(pretrained.weights, shapes)
        weights = {k: np.zeros(shapes[k].shape, np.float32) for k in lacking} | pretrained.weights
        forward = by_size_of_work(
            measure_pretraining(model), model, shapes, weights, self._placement,
            has_one_shape=True, logits=EVALUATION_MASKING * model.vocab_size,
        )  # fmt: skip
        with tempfile.TemporaryDirectory() as scratch:
            prepare_store(corpus, tokenizer, Path(scratch, "data"), {}, hold_out=False)
            store = open_store(Path(scratch, "data"))
            tokens, length = len(store.train.tokens), self._length or pretrained.max_length
            if length > _LONGEST_PADDED:  # a short text needs no longer row than it fills
                needed = tokens + 3 * len(store.train.sentences)  # with the special tokens
                length = min(length, max(_LONGEST_PADDED, needed))
            batches = evaluation_batches(store.train, tokenizer, pretrained.objective, length)
            forward = forward.sooner(tokens, length) or forward
            rows = batch_size or max(1, batch_tokens(forward.on_gpu) // length)
            passed = batches.one_pass(min(rows, batches.epochs.rows_in_epoch))
            metrics = mean_metrics(map(forward.run, passed))
        if lacking or not model.has_nsp_head:
            metrics |= {"nsp_loss": None, "nsp_accuracy": None}
        return metrics | {"tokens": tokens}, store.record["corpus"]

    def keras_encoder(self) -> "keras.Model":
        """A new, trainable Keras model from `tokenize`'s inputs to `last_hidden_state` and, if the
        model has a pooler, `pooler_output`. It has dropout when training."""
        self._placement.start()
        from bertpre.models.keras_ops import keras_model

        pretrained = self._pretrained
        _, outputs = named_outputs(pretrained, None)
        return keras_model(pretrained.architecture, pretrained.weights, outputs)

    @functools.cached_property
    def _task(self) -> Task:
        if task := task_of(self._pretrained):
            return task
        self._pretrained.check_vectors()
        name = self._pretrained.name
        raise UserError(f"{name} has no task head. Train one with `bertpre finetune`.")


def _placement(asked: DeviceConfig, start_tensorflow: Callable[[], object] | None) -> Placement:
    @functools.cache
    def start() -> tuple[bool, str]:
        if start_tensorflow:
            start_tensorflow()
        from bertpre.train.devices import inference_device
        from bertpre.train.discovery import missing_gpu_warning

        if warning := missing_gpu_warning(asked.device):
            log.warning("%s", warning)
        if asked.device == "cpu":
            inference_device("auto")  # the calling program keeps its GPUs, and their memory
            return False, "float32" if asked.precision == "auto" else asked.precision
        on_gpu, precision = inference_device(asked.device, asked.precision)
        if on_gpu:
            log.info("Running on a GPU, in %s.", precision)
        return on_gpu, precision

    return Placement(start, asked.device == "gpu" or asked.precision not in ("auto", "float32"))


def named_outputs(
    pretrained: PretrainedModel, task: Task | None
) -> tuple[Shapes, Callable[[Ops, Tokens], dict[str, Array]]]:
    """What other tools get: the task's output, or else the encoder's; and the weights it reads."""
    model = pretrained.architecture.for_fine_tuning()
    has_pooler = model.pooler_shapes().keys() <= pretrained.weights.keys()
    has_pooler &= not model.transforms_for_tasks  # those weights are then the masked-LM head's

    def outputs(ops: Ops, tokens: Tokens) -> dict[str, Array]:
        if task:
            return task.head.exported(ops, model, tokens, task.output_name)
        found = {"last_hidden_state": (states := model.encode(ops, tokens))}
        return found | {"pooler_output": model.pool(ops, states[:, 0])} if has_pooler else found

    of_encoder = model.encoder_shapes() | (model.pooler_shapes() if has_pooler else {})
    shapes = task.head.shapes(model) if task else of_encoder
    pretrained.weights_for(shapes)
    return shapes, outputs


def parts_of(
    table: Table, choose: Callable[[Table], list[str]], read: Callable[[Table, str], list[str]]
) -> Iterator[Part]:
    columns = choose(table)
    for part in table.parts():
        yield Part(part.rows, [read(part, name) for name in columns])


def _from_memory(
    texts: Any,
    second_texts: Any,
    text_column: str | None,
    of_table: Callable[[Table], Iterator[Part]],
) -> tuple[Iterator[Part], int]:
    """A text, texts or a table, in parts; and its rows, or 0 if they are not known."""
    first, items = _peek(texts, "texts")
    count = 1 if isinstance(texts, str) else len(texts) if isinstance(texts, Sized) else 0
    if isinstance(first, Mapping):
        if second_texts is not None:
            raise UserError("A table holds both texts of a pair, so leave out `second_texts`.")
        return of_table(Table.of_items(items, "texts", text_column)), count
    if text_column:
        raise UserError("`texts` has no columns, so leave out `text_column`.")
    columns = [_checked(items, "texts")]
    if second_texts is not None:
        columns.append(_checked(_peek(second_texts, "second_texts")[1], "second_texts"))
    return _parts_of_texts(columns), count


def _peek(data: Any, name: str) -> tuple[Any, Iterator[Any]]:
    items = iter([data]) if isinstance(data, str) else items_of(data, name)
    for first in items:
        return first, itertools.chain([first], items)
    raise UserError(f"`{name}` is empty. Give one or more texts.")


def _checked(items: Iterable[Any], name: str) -> Iterator[str]:
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise UserError(
                f"`{name}[{index}]` is {repr(item)[:60]}, which is not a text. Fill it in or leave "
                "it out. Pairs go in a table, or in `texts` and `second_texts`."
            )
        yield item


def _parts_of_texts(columns: list[Iterator[str]]) -> Iterator[Part]:
    done = 0
    while any(texts := [list(itertools.islice(x, _TEXTS_IN_A_PART)) for x in columns]):
        if len(texts[0]) != len(texts[-1]):
            counts = [
                done + len(x) + sum(1 for _ in y) for x, y in zip(texts, columns, strict=True)
            ]
            raise UserError(f"There are {counts[0]} texts, but {counts[1]} second texts.")
        done += len(texts[0])
        yield Part([], texts)


def _with_progress(parts: Iterable[Part], rows: int, runner: Runner, label: str) -> Iterator[Part]:
    """A large model takes minutes over one part, so the bar moves with the runner's batches."""
    done = size = 0

    def show(fraction: float) -> None:
        so_far = done + int(fraction * size)
        progress.update(so_far / rows if rows else 0.0, counted(so_far, "row"))

    with Progress(label) as progress, runner.encoding.counting_long_texts():
        try:
            for part in parts:
                size = len(part.texts[0])
                runner.report, runner.parts = show, max(rows, done + size) / size
                yield part
                done += size
        finally:
            runner.report, runner.parts = None, 1.0


def _against_its_run(model: str, task: Task, predictions: np.ndarray, data: Labelled) -> Metrics:
    """Where its run is at hand: the rows that the model was fine-tuned on, and the baseline.

    `model` names a run or its export. An export that was moved has no training file.
    """
    folder = Path(model).expanduser()
    run = Run(folder.parent if folder == Run(folder.parent).export else folder)
    if not (run.table_copy("train_file") and run.checkpoints.steps()):
        return {}
    try:
        train, heldout = split_of(run, copy.deepcopy(task))
    except UserError as error:
        log.warning("There is no baseline, and no search for rows that were trained on: %s", error)
        return {}
    if found := overlap(task, predictions, data, train):
        copied = found["overlap"]
        result = "They are left out." if copied["without"] else "These are training scores."
        log.warning(
            "%s was fine-tuned on %s of the %s rows, the first at %s. %s", run,
            f"{copied['rows']:,}", f"{len(data):,}", copied["where"][0], result,
        )  # fmt: skip
    fresh = np.flatnonzero(~data.are_in(train))
    if len(fresh) and (name := run.current_results().get("baseline", {}).get("name")):
        # On all the rows, so that it searches the same documents as the model.
        name, simple, theirs = _baseline(run, task, name, train, heldout, data)
        both = (task, predictions[fresh]), (simple, theirs[fresh])
        found["baseline"] = {"name": name} | compare(*both, data.targets[fresh], simple.headline)
    return found


def _baseline(
    run: Run, task: Task, name: str, train: Labelled, heldout: Labelled, data: Labelled
) -> tuple[str, Task, np.ndarray]:
    """Trains the run's baseline again: its name, its calibrated task, and its predictions."""
    assert run.manifest
    settings, simple = run.manifest.settings, copy.copy(task)
    options = {k: v for k, v in task.spec.options.items() if k != "thresholds"}
    simple.spec = dataclasses.replace(task.spec, options=options)
    simple.asked_weights = settings["class_weights"]
    simple.choose_score(data)
    log.info("Training the baseline, %s", simple.baseline_name)
    found = (predict := simple.baselines(train))(data)
    name = name if name in found else simple.baseline_name  # the run's may have needed its corpus
    heldout = heldout.take(np.flatnonzero(~heldout.are_in(train)))
    if task.spec.options.get("thresholds") and len(heldout):
        simple, _ = simple.calibrated(predict(heldout)[name], heldout.targets)
        return name, simple, found[name] / simple.temperature
    return name, simple, found[name]
