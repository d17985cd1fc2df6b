"""The lexical start: weights with which a stock encoder's mean state is nearly a TF-IDF vector.

Minutes of masked LM teach a model neither to match rare words nor that `Cats` is like `cat`.
"""

import unicodedata

import numpy as np

from bertpre.errors import UserError
from bertpre.models import bert, modernbert
from bertpre.models.architecture import Architecture, Weights
from bertpre.models.bert_init import TOKEN_RMS
from bertpre.pretrained import PretrainedModel
from bertpre.vocab import Tokenizer

# Of pretraining from scratch. A guess: after billions, even BERT-Tiny does nearly as well alone.
_ENOUGH_TOKENS = 100_000_000
_COMMON = 2.5e-3  # a token of this frequency counts half
_LONGEST, _SHORTEST = 0.98, 0.01  # a token's vector, in a state of length 1
_FILLER_FRACTION = 1 / 16  # of the dimensions: so many that dropout never takes them all
_TEXT_TOKENS = 16  # for document frequencies, from counts of tokens
_RIDGE = 0.01


def starts_lexically(start: PretrainedModel, asked: bool | None) -> bool:
    """`asked` is --lexical_start."""
    model, tokens = start.architecture, start.scratch_tokens
    is_narrow = model.encoder_shapes()[model.token_table].shape[1] != model.hidden_size
    if asked and (start.sentence_options or is_narrow):
        why = "embeddings narrower than its layers" if is_narrow else "vectors of its own already"
        raise UserError(
            f"--lexical_start does not suit {start.name}, which has {why}. Leave it out."
        )
    is_brief = tokens is not None and tokens < _ENOUGH_TOKENS and not start.sentence_options
    return is_brief if asked is None else asked


def lexical_weights(start: PretrainedModel, token_ids: np.ndarray, seed: int) -> Weights:
    """Those of the encoder that change. `token_ids` are the training texts', end to end.

    A norm gives every state the same length. So a common token has a short vector, and the rest
    of that length is in filler dimensions, which the last norm leaves out.
    """
    from scipy.special import softmax

    model, tokenizer = start.architecture, start.tokenizer
    counts = np.bincount(token_ids, minlength=len(tokenizer)) * tokenizer.is_ordinary
    in_task = (counts + 0.5) / (counts + 0.5).sum()
    bias = start.weights.get(model.output_bias)  # masked LM's: the corpus's log frequencies
    in_corpus = in_task if bias is None else softmax(bias[: len(tokenizer)])
    rarity = ((_COMMON + in_task) * (_COMMON + in_corpus)) ** -0.5
    worth = rarity * np.where(tokenizer.is_byte, 1, [*map(_worth, tokenizer.readable_tokens)])
    lengths = np.where(tokenizer.is_ordinary, _LONGEST * worth / worth.max(), _SHORTEST)

    fillers = 2 * max(1, round(_FILLER_FRACTION * model.hidden_size / 2))
    vectors = _spelling(tokenizer, counts, model.hidden_size - fillers, seed)
    vectors = _whitened(vectors - vectors.mean(axis=1, keepdims=True), in_task * lengths**2)
    filling = np.outer(np.sqrt((1 - lengths**2) / fillers), np.resize([1, -1], fillers))
    table = TOKEN_RMS * model.hidden_size**0.5 * np.c_[lengths[:, None] * vectors, filling]
    return _passing_on(model, fillers) | {model.token_table: table.astype(np.float32)}


def _passing_on(model: Architecture, fillers: int) -> Weights:
    """Positions and layers add nothing to a token's embedding, until they are trained."""
    is_modern = isinstance(model, modernbert.ModernBert)
    family, depth = modernbert if is_modern else bert, model.num_hidden_layers
    layers = [family.layer_names(number) for number in range(depth)]
    outputs = {name for x in layers for name in (x.attention_output, x.output)}
    weights: Weights = {}
    for name, (shape, role) in model.encoder_shapes().items():
        layer, _, kind = name.rpartition(".")
        if layer.lower().endswith("norm"):
            weights[name] = np.full(shape, kind == "weight", np.float32)
        elif role == "embeddings" or layer in outputs:
            weights[name] = np.zeros(shape, np.float32)
    last = modernbert.FINAL_NORM if is_modern else bert.layer_names(depth - 1).output_norm
    weights[f"{last}.weight"][-fillers:] = 0
    return weights


def _worth(piece: str) -> float:
    """A number tells texts apart better than a word as rare as it, and punctuation worse."""
    return 1.5 if any(map(str.isdigit, piece)) else 1.0 if any(map(str.isalnum, piece)) else 0.5


def _runs(piece: str) -> list[str]:
    """Of two and three letters. A Korean syllable is two or three letters too."""
    letters = unicodedata.normalize("NFD", piece.lower().removeprefix("##"))
    runs = [letters[i : i + n] for n in (2, 3) for i in range(len(letters) - n + 1)]
    return runs or [letters]


def _spelling(tokenizer: Tokenizer, counts: np.ndarray, size: int, seed: int) -> np.ndarray:
    """[vocabulary, size] A random projection of the TF-IDF vector of each token's runs."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import normalize

    pieces = zip(tokenizer.readable_tokens, tokenizer.is_byte, strict=True)
    runs = [[f"byte {i}"] if is_byte else _runs(x) for i, (x, is_byte) in enumerate(pieces)]
    matrix = CountVectorizer(analyzer=list).fit_transform(runs)  # [vocabulary, runs], sparse
    idf = 1 + np.log1p(counts.sum() / _TEXT_TOKENS / (1 + counts @ matrix))
    directions = np.random.default_rng(seed).standard_normal((len(idf), size))
    return normalize(matrix @ (idf[:, None] * directions))


def _whitened(vectors: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """So that, with tokens in these `shares`, unrelated texts have a cosine of about zero."""
    from sklearn.preprocessing import normalize

    centred = vectors - np.average(vectors, axis=0, weights=shares)
    variances, axes = np.linalg.eigh(centred.T * shares @ centred)
    return normalize(centred @ (axes * (variances / variances.mean() + _RIDGE) ** -0.5 @ axes.T))
