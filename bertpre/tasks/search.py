"""Search and similarity: vectors that are close for texts that belong together."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bertpre.config import TaskConfig
from bertpre.config.recipes import TaskRecipe
from bertpre.dataset.sequences import Columns, Encoding, Examples, PackedExamples, TaskBatch
from bertpre.models.architecture import ENCODER, Architecture, Array, Tokens, Weights
from bertpre.models.heads import PoolingHead
from bertpre.pretrained import PretrainedModel, prompt_of
from bertpre.read.columns import Row, single_labels
from bertpre.read.tables import Table
from bertpre.read.text import clean, search_terms, text_key
from bertpre.run.checkpoints import TaskSpec
from bertpre.runner import Runner
from bertpre.tasks.base import (
    Baselines,
    Labelled,
    Task,
    correlation,
    correlation_statistics,
    mistake,
    ranks,
)
from bertpre.tasks.search_files import (
    TEST_SPLITS,
    RelatedTexts,
    SearchSet,
    find_judgements,
    is_search_folder,
    looks_related,
    named_columns,
    read_related,
    read_search_set,
)
from bertpre.tasks.search_start import lexical_weights, starts_lexically

log = logging.getLogger(__name__)

_SCALE = 20.0  # from cosines to logits
_LEXICAL_SCALE = 5.0  # for ranking cosines that spread from 0 to 1, as TF-IDF's do
_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("{folder}")
model.encode(["Your text", "Another"])"""


_ONNX_USAGE = """\
def predict(texts):
    return run(tokenizer.encode_batch({texts}))  # [texts, size]"""
# Gives the scores [queries, documents] of a slice of the queries.
Scorer = Callable[[slice], np.ndarray]
_DEPTH = 10
_SCORES_AT_ONCE = 1 << 23
_K1, _B = 1.2, 0.75  # BM25's usual term saturation and length normalization


class Embedding(Task):
    """A target is a pair's score or, for a pair that simply matches, NaN.

    For scoring, a prediction is a scored pair's cosine, or else the nDCG of a search for the
    pair's first text.
    """

    losses = ("contrastive",)
    class_kind = ENCODER
    pipeline = "sentence-similarity"
    output_name = "sentence_embedding"
    couples_examples, has_new_head = True, False

    @classmethod
    def claims(cls, table: Table, label_column: str) -> bool:
        return not single_labels(table, label_column) and looks_related(table)

    @classmethod
    def from_table(
        cls, table: Table, name: str, asked: TaskConfig, start: PretrainedModel
    ) -> tuple[TaskSpec, Labelled]:
        options = start.options_to_tune()
        found, columns = read_related(table, asked.label_column or "")
        named = [asked.label_column] if asked.label_column else []
        if starts_lexically(start, asked.lexical_start):
            options["lexical_start"] = True
        spec = TaskSpec(name, [], asked.head, [], named, options | {"columns": columns})
        return spec, _labelled(found, table)

    def read(self, table: Table, label_column: str = "") -> Labelled:
        if table.flag == "train_file" or not is_search_folder(table.path):
            column = label_column or "".join(self.spec.label_columns)
            options = self.spec.options
            most = options.get("most_partners")
            found, _ = read_related(table, column, options.get("columns", ()), most)
            return _labelled(found, table)
        search = read_search_set(table.path, table.config, table.flag)
        texts = dict(zip(search.document_ids, search.documents, strict=True))
        best = [max((y in texts, grade, y) for y, grade in x.items())[2] for x in search.relevance]
        found = RelatedTexts(search.queries, [texts.get(x, "") for x in best])
        return dataclasses.replace(_labelled(found, table), shared=search)

    def text_columns(self, table: Table) -> list[str]:
        usual = [] if table.config.text_column else named_columns(table.names)[:2]
        return usual or super().text_columns(table)

    def has_own_test_set(self, table: Table) -> bool:
        return bool(table.path and find_judgements(table.path, TEST_SPLITS))

    def groups(self, data: Labelled) -> list[Any]:
        return [clean(text)[0] for text in data.texts[0]]

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        super().fit(train, heldout, encoding)
        self.choose_score(heldout)

    def choose_score(self, data: Labelled) -> None:
        self.spec.options["score"] = "spearman" if _are_scored(data.targets) else "ndcg_at_10"

    def recipe(self, start: PretrainedModel) -> TaskRecipe:
        wanted = 500 if self._is_lexical else 200  # steps
        return TaskRecipe(
            epochs=lambda steps: min(10, max(1, round(wanted / steps))),
            smallest_batch_size=32,  # the batch is its negatives
            # A model that embeds well already is easily spoiled.
            learning_rate_factor=1 / 6 if start.sentence_options else 1 / 2,
        )

    def initial_weights(self, start: PretrainedModel, examples: Examples, seed: int) -> Weights:
        if not self._is_lexical:
            return {}
        log.info(
            "Most of the pretrained weights of %s are replaced, so that its vectors start as "
            "TF-IDF's: after brief pretraining, those match texts better. To keep the weights, "
            "give --nolexical_start in a new --output_dir.", start.name,
        )  # fmt: skip
        return lexical_weights(start, examples.sequences.ids, seed)

    @property
    def _is_lexical(self) -> bool:
        return "lexical_start" in self.spec.options

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Targets are [examples, 1 + texts]: the score, then a number that equal texts share.

        An absent negative has the number 0.
        """
        texts = [text for row in zip(*data.texts, strict=True) for text in row]
        numbers: dict[str, int] = {}
        same = [numbers.setdefault(text_key(x), len(numbers) + 1) if x else 0 for x in texts]
        targets = np.c_[data.targets, np.reshape(same, (len(data), -1))].astype(np.float32)
        return PackedExamples(encoding.cut([texts], self._prompt), targets, len(data.texts))

    @property
    def head(self) -> PoolingHead:
        return PoolingHead.of(self.spec.options)

    @property
    def _prompt(self) -> str:
        return prompt_of(self.spec.options)

    def outputs(self, ops: Any, model: Architecture, batch: TaskBatch, texts: int) -> Array:
        """[batch, texts, hidden] of length one."""
        head = dataclasses.replace(self.head, normalize=True)
        return head.by_text(ops, model, Tokens(*(x[:, 0] for x in batch[:4])), texts)

    def loss(self, logits: Any, targets: Any) -> Any:
        import tensorflow as tf

        real = targets[:, 1] > 0  # an empty example, which fills a batch up, has zeros
        scores, is_scored = targets[:, 0], ~tf.reduce_any(tf.math.is_nan(targets[:, 0]))
        return tf.where(
            is_scored,
            _ranking_loss(logits, scores, real, _LEXICAL_SCALE if self._is_lexical else _SCALE),
            _search_loss(logits, targets[:, 1:], real),
        )

    def predict(self, runner: Runner, texts: Columns) -> np.ndarray:
        """The cosines of pairs, or the vectors of single texts."""
        vectors = [runner(runner.encoding.cut([column], self._prompt)) for column in texts]
        if len(vectors) == 1:
            return vectors[0]
        if "similarity_fn_name" in self.spec.options:  # the dot product
            return (vectors[0] * vectors[1]).sum(axis=1)
        first, second = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12) for x in vectors)
        return (first * second).sum(axis=1)

    def characters(self, data: Labelled) -> int:
        if search := data.shared:
            return sum(map(len, [*search.queries, *search.documents]))
        return super().characters(data)

    def predict_labelled(self, runner: Runner, data: Labelled) -> np.ndarray:
        if _are_scored(data.targets):
            return self.predict(runner, data.texts)
        search = _search_set(data)
        queries, documents = (self.predict(runner, [x]) for x in (search.queries, search.documents))
        if "similarity_fn_name" in self.spec.options:
            return ndcg_by_query(search, lambda block: queries[block] @ documents.T)
        return ndcg_by_query(search, cosine_scorer(queries, documents))

    def decode(self, predictions: np.ndarray) -> list[Row]:
        name = "similarity" if predictions.ndim == 1 else "embedding"
        return [{name: x} for x in predictions.astype(float).round(6).tolist()]

    @property
    def baseline_name(self) -> str:  # type: ignore[override]
        return "TF-IDF's cosine" if self.score_name == "spearman" else "BM25"

    def baselines(self, train: Labelled) -> Baselines:
        def predict(data: Labelled) -> np.ndarray:
            if _are_scored(data.targets):
                return lexical_similarities(*data.texts)
            return ndcg_by_query(search := _search_set(data), bm25_scorer(search))

        return lambda data: {self.baseline_name: predict(data)}

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def onnx_usage(self) -> str:
        prompted = f"[{self._prompt!r} + text for text in texts]"
        return _ONNX_USAGE.format(texts=prompted if self._prompt else "texts")

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        if _are_scored(targets):
            return correlation_statistics(ranks(predictions), ranks(targets))
        return predictions[:, None]

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        if sums.shape[1] > 1:
            return {"spearman": correlation(sums / count)}
        return {"ndcg_at_10": sums[:, 0] / count}

    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """The pairs whose rank is furthest off, or the queries that found nothing."""
        if not _are_scored(data.targets):
            missed = np.flatnonzero(predictions == 0)[:most]
            return [mistake(data, i, "relevant", "not among the first ten") for i in missed]
        gaps = np.abs(ranks(predictions) - ranks(data.targets))
        worst = np.argsort(-gaps)[: min(most, np.count_nonzero(gaps > len(gaps) / 4))]
        return [
            mistake(data, i, float(data.targets[i]), round(float(predictions[i]), 3)) for i in worst
        ]

    @property
    def score_name(self) -> str:
        return str(self.spec.options.get("score", "ndcg_at_10"))


def _search_loss(vectors: Any, numbers: Any, real: Any) -> Any:
    """Each first text must pick its own second one from all of the batch's."""
    import tensorflow as tf

    candidates = tf.reshape(tf.transpose(vectors[:, 1:], [1, 0, 2]), [-1, tf.shape(vectors)[2]])
    theirs = tf.reshape(tf.transpose(numbers[:, 1:]), [-1])  # [candidates] the positives first
    logits = _SCALE * tf.matmul(vectors[:, 0], candidates, transpose_b=True)  # [batch, candidates]
    own = tf.eye(tf.shape(logits)[0], tf.shape(logits)[1], dtype=tf.bool)
    # No negative is the text itself, or a copy of any text that is paired with it.
    same_first = tf.cast((numbers[:, :1] == numbers[:, 0]) & real, tf.float32)
    is_paired = same_first @ tf.cast(numbers[:, 1:2] == theirs, tf.float32) > 0
    is_negative = (theirs > 0) & ~is_paired & (numbers[:, :1] != theirs)
    normalizer = tf.reduce_logsumexp(tf.where(own | is_negative, logits, -1e4), axis=1)
    return normalizer - tf.linalg.diag_part(logits)


def _ranking_loss(vectors: Any, scores: Any, real: Any, scale: float) -> Any:
    """A pair's cosine must exceed those of the pairs with lower scores (CoSENT)."""
    import tensorflow as tf

    logits = scale * tf.reduce_sum(vectors[:, 0] * vectors[:, 1], axis=1)  # [batch]
    is_lower = (scores[:, None] > scores) & real
    gaps = tf.where(is_lower, logits - logits[:, None], -1e4)  # [batch, batch]
    return tf.math.softplus(tf.reduce_logsumexp(gaps, axis=1))


def _are_scored(targets: np.ndarray) -> bool:
    return not np.isnan(targets).any()


def _labelled(found: RelatedTexts, table: Table) -> Labelled:
    texts, count = [found.anchors, found.positives, *found.negatives], len(found.anchors)
    scores = np.full(count, np.nan) if found.scores is None else found.scores
    return Labelled(list(texts), scores, [f"{table.name}, example {i + 1}" for i in range(count)])


def _search_set(data: Labelled) -> SearchSet:
    """With a query for each example. Without judgements, it must find its positives among all."""
    if data.shared:
        return data.shared
    anchors, positives, *negatives = data.texts
    documents = list(dict.fromkeys([*positives, *filter(None, itertools.chain(*negatives))]))
    ids = {text: str(number) for number, text in enumerate(documents)}
    relevance: dict[str, dict[str, int]] = {}
    for anchor, positive in zip(anchors, positives, strict=True):
        relevance.setdefault(anchor, {})[ids[positive]] = 1
    return SearchSet(list(ids.values()), documents, list(anchors), [relevance[x] for x in anchors])


def ndcg_by_query(search: SearchSet, scorer: Scorer) -> np.ndarray:
    """[queries] trec_eval's ndcg_cut.10: the gain is the grade, and the greater id wins a tie."""
    ids = search.document_ids
    id_order = np.argsort(sorted(range(len(ids)), key=ids.__getitem__))  # [documents]
    discounts = 1 / np.log2(np.arange(_DEPTH) + 2)
    depth, step = min(_DEPTH, len(ids)), max(1, _SCORES_AT_ONCE // len(ids))
    found = []
    for start in range(0, len(search.queries), step):
        block = slice(start, start + step)
        for scores, grades in zip(scorer(block), search.relevance[block], strict=True):
            candidates = np.flatnonzero(scores >= np.partition(scores, -depth)[-depth])
            top = candidates[np.lexsort((id_order[candidates], scores[candidates]))[::-1][:depth]]
            gains = [max(0, grades.get(ids[index], 0)) for index in top]
            ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)[:_DEPTH]
            best = discounts[: len(ideal)] @ ideal
            found.append(discounts[: len(gains)] @ gains / best if ideal else 0.0)
    return np.array(found)


def cosine_scorer(queries: np.ndarray, documents: np.ndarray) -> Scorer:
    """From vectors [queries, size] and [documents, size], which are not copied."""
    query_norms, document_norms = (
        np.sqrt(np.einsum("ij,ij->i", x, x)).clip(1e-12) for x in (queries, documents)
    )
    return lambda block: (queries[block] / query_norms[block, None]) @ documents.T / document_norms


def bm25_scorer(search: SearchSet) -> Scorer:
    """BM25 with Lucene's inverse document frequency, without stemming or stop words."""
    from sklearn.feature_extraction.text import CountVectorizer

    if not any(map(search_terms, search.documents)):
        return lambda block: np.zeros((len(search.queries[block]), len(search.documents)))
    vectorizer = CountVectorizer(analyzer=search_terms, dtype=np.float32)
    counts = vectorizer.fit_transform(search.documents)  # [documents, terms], sparse rows
    lengths = np.asarray(counts.sum(axis=1)).ravel()
    frequencies = np.bincount(counts.indices, minlength=counts.shape[1])
    idf = np.log1p((len(lengths) - frequencies + 0.5) / (frequencies + 0.5))
    damping = np.repeat(_K1 * (1 - _B + _B * lengths / lengths.mean()), np.diff(counts.indptr))
    counts.data = idf[counts.indices] * counts.data / (counts.data + damping)
    weights, queries = counts.T.tocsr(), vectorizer.transform(search.queries)
    return lambda block: (queries[block] @ weights).toarray()


def lexical_similarities(first: Sequence[str], second: Sequence[str]) -> np.ndarray:
    """[pairs] The cosine of TF-IDF vectors of character n-grams, which suit any script."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 3), sublinear_tf=True)
    vectors = vectorizer.fit_transform([*first, *second])
    return np.asarray(vectors[: len(first)].multiply(vectors[len(first) :]).sum(axis=1)).ravel()
