"""Vectors that are close for texts that belong together.

A target is a pair's score or, for a pair that simply matches, NaN. For scoring, a prediction is a
scored pair's cosine, or else the nDCG of a search for the pair's first text.
"""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bertpre.config import BertConfig, ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.dataset.examples import Examples, PackedExamples
from bertpre.dataset.labelled import Columns, Labelled, text_key
from bertpre.dataset.related import RelatedTexts, looks_related, named_columns, read_related
from bertpre.dataset.search import SearchSet, is_search_folder, read_search_set
from bertpre.dataset.sequences import Encoding
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks import ranking, scoring
from bertpre.tasks.base import Metrics, Row, Task, mistake

if TYPE_CHECKING:
    from bertpre.model.heads import Head
    from bertpre.model.runner import Runner

log = logging.getLogger(__name__)

_SCALE = 20.0  # from cosines to logits
_USAGE = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("{folder}")
model.encode(["Your text", "Another"])"""


class Embedding(Task):
    losses = ("contrastive",)
    baseline_name = "BM25"
    huggingface_class = "BertModel"
    pipeline = "sentence-similarity"
    output_name = "sentence_embedding"
    couples_examples = True

    @classmethod
    def claims(cls, path: Path, reading: ReadingConfig) -> bool:
        return looks_related(path, reading)

    def usual_columns(self, names: list[str]) -> list[str]:
        return named_columns(names)[:2]

    @classmethod
    def from_file(
        cls, path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
    ) -> tuple[Self, Labelled]:
        options = start.sentence_options or {"pooling": "mean", "normalize": True}
        if options["pooling"] == "other":
            log.warning("%s pools in a way that bertpre lacks, so this takes the mean.", start.name)
            options = options | {"pooling": "mean"}
        columns = [asked.label_column] if asked.label_column else []
        task = cls(TaskSpec(asked.task, [], asked.head, [], columns, dict(options)), asked.loss)
        return task, _labelled(
            read_related(str(path), reading, "train_file", asked.label_column), path
        )

    def read(
        self, path: Path, reading: ReadingConfig, flag: str, label_column: str = ""
    ) -> Labelled:
        if not is_search_folder(path):
            found = read_related(
                str(path), reading, flag, label_column or "".join(self.spec.label_columns)
            )
            return self._scored_on(_labelled(found, path))
        search = read_search_set(str(path), reading, flag)
        texts = dict(zip(search.document_ids, search.documents, strict=True))
        best = [max((y in texts, grade, y) for y, grade in x.items())[2] for x in search.relevance]
        found = RelatedTexts("pairs", search.queries, [texts.get(x, "") for x in best])
        return self._scored_on(dataclasses.replace(_labelled(found, path), shared=search))

    def _scored_on(self, heldout: Labelled) -> Labelled:
        self.spec.options["score"] = "spearman" if _are_scored(heldout.targets) else "ndcg_at_10"
        if _are_scored(heldout.targets):
            self.baseline_name = "TF-IDF's cosine"
        return heldout

    def groups(self, data: Labelled) -> list[Any]:
        return list(data.texts[0])

    def fit(self, train: Labelled, heldout: Labelled, encoding: Encoding) -> None:
        self._scored_on(heldout)

    def examples(self, data: Labelled, encoding: Encoding) -> Examples:
        """Targets are [examples, 1 + texts]: the score, then a number that equal texts share."""
        texts, numbers = (
            [text for row in zip(*data.texts, strict=True) for text in row],
            dict[str, int](),
        )
        same = np.array([numbers.setdefault(text_key(x), len(numbers) + 1) for x in texts])
        targets = np.c_[data.targets, same.reshape(len(data), -1)].astype(np.float32)
        return PackedExamples(encoding.cut([texts]), targets, len(data.texts))

    def make_head(self, config: BertConfig, dtype: str = "float32") -> "Head":
        from bertpre.model.heads import PoolingHead

        return PoolingHead(
            config, self.spec.options["pooling"], self.spec.options["normalize"], dtype
        )

    def pool(self, outputs: Any, mask: Any) -> Any:
        import tensorflow as tf

        return tf.math.l2_normalize(outputs, axis=2)  # [batch, texts, hidden]

    def loss(self, logits: Any, targets: Any, class_weights: np.ndarray) -> Any:
        import tensorflow as tf

        real = targets[:, 1] > 0  # an empty example, which fills a batch up, has zeros
        scores, is_scored = targets[:, 0], ~tf.reduce_any(tf.math.is_nan(targets[:, 0]))
        return tf.where(
            is_scored,
            _ranking_loss(logits, scores, real),
            _search_loss(logits, targets[:, 1:], real),
        )

    def predict(self, runner: "Runner", texts: Columns) -> np.ndarray:
        """The cosines of pairs, or the vectors of single texts."""
        vectors = [runner(runner.encoding.cut([column])) for column in texts]
        if len(vectors) == 1:
            return vectors[0]
        first, second = (x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12) for x in vectors)
        return (first * second).sum(axis=1)

    def predict_labelled(self, runner: "Runner", data: Labelled) -> np.ndarray:
        if _are_scored(data.targets):
            return self.predict(runner, data.texts)
        search = _search_set(data)
        vectors = (self.predict(runner, [x]) for x in (search.queries, search.documents))
        return ranking.ndcg_by_query(search, ranking.cosine_scorer(*vectors))

    def decode(self, predictions: np.ndarray) -> list[Row]:
        name = "similarity" if predictions.ndim == 1 else "embedding"
        return [{name: x} for x in predictions.astype(float).round(6).tolist()]

    def baseline(self, train: Labelled) -> Callable[[Labelled], np.ndarray]:
        def predict(data: Labelled) -> np.ndarray:
            if _are_scored(data.targets):
                return ranking.lexical_similarities(*data.texts)
            return ranking.ndcg_by_query(search := _search_set(data), ranking.bm25_scorer(search))

        return predict

    def usage(self, folder: str) -> str:
        return _USAGE.format(folder=folder)

    def metrics(self, predictions: np.ndarray, targets: np.ndarray) -> Metrics:
        if _are_scored(targets):
            return {"spearman": ranking.spearman(predictions, targets)}
        return {"ndcg_at_10": float(predictions.mean())}

    def statistics(self, predictions: np.ndarray, targets: np.ndarray) -> Any:
        if _are_scored(targets):
            return scoring.correlation_statistics(
                scoring.ranks(predictions), scoring.ranks(targets)
            )
        return predictions[:, None]

    def summarize(self, sums: np.ndarray, count: int) -> dict[str, np.ndarray]:
        if sums.shape[1] > 1:
            return {"spearman": scoring.correlation(sums / count)}
        return {"ndcg_at_10": sums[:, 0] / count}

    def mistakes(self, predictions: np.ndarray, data: Labelled, most: int) -> list[Row]:
        """The pairs whose rank is furthest off, or the queries that found nothing."""
        if not _are_scored(data.targets):
            missed = np.flatnonzero(predictions == 0)[:most]
            return [mistake(data, i, "relevant", "not among the first ten") for i in missed]
        gaps = np.abs(scoring.ranks(predictions) - scoring.ranks(data.targets))
        worst = np.argsort(-gaps)[: min(most, np.count_nonzero(gaps > len(gaps) / 4))]
        return [
            mistake(data, i, float(data.targets[i]), round(float(predictions[i]), 3)) for i in worst
        ]

    def score_name(self, is_weighted: bool) -> str:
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
    is_there = tf.tile(real, [tf.shape(vectors)[1] - 1])
    is_negative = is_there & ~is_paired & (numbers[:, :1] != theirs)
    normalizer = tf.reduce_logsumexp(tf.where(own | is_negative, logits, -1e4), axis=1)
    return normalizer - tf.linalg.diag_part(logits)


def _ranking_loss(vectors: Any, scores: Any, real: Any) -> Any:
    """A pair's cosine must exceed those of the pairs with lower scores (CoSENT)."""
    import tensorflow as tf

    logits = _SCALE * tf.reduce_sum(vectors[:, 0] * vectors[:, 1], axis=1)  # [batch]
    is_lower = (scores[:, None] > scores) & real
    gaps = tf.where(is_lower, logits - logits[:, None], -1e4)  # [batch, batch]
    return tf.math.softplus(tf.reduce_logsumexp(gaps, axis=1))


def _are_scored(targets: np.ndarray) -> bool:
    return not np.isnan(targets).any()


def _labelled(found: RelatedTexts, path: Path) -> Labelled:
    texts, count = [found.anchors, found.positives, found.negatives], len(found.anchors)
    scores = np.full(count, np.nan) if found.scores is None else found.scores
    return Labelled(
        [x for x in texts if x], scores, [f"{path}, example {i + 1}" for i in range(count)]
    )


def _search_set(data: Labelled) -> SearchSet:
    """With a query for each example."""
    if data.shared:
        return data.shared
    anchors, positives, *negatives = map(list, data.texts)
    search = RelatedTexts("pairs", anchors, positives, next(iter(negatives), None)).as_search_set()
    relevance = dict(zip(search.queries, search.relevance, strict=True))
    return search._replace(
        queries=list(data.texts[0]), relevance=[relevance[x] for x in data.texts[0]]
    )


TASK = Embedding
