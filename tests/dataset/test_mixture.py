import numpy as np
import pytest

from bertpre.config import VocabConfig
from bertpre.dataset.batches import Batches
from bertpre.dataset.mixture import Phase, tokens_by_source, weighted
from bertpre.dataset.store import Store
from bertpre.vocab.spiece import SentencePieceTokenizer, train_on_mixture
from tests.helpers import ENGLISH, KOREAN, examples, text_of

# Long documents, very short ones, and a few. All the tokens of source `n` are `FIRST + n`.
SOURCES = [[[20] * 30] * 60, [[7]] * 3000, [[15] * 8] * 40]
SIZES, FIRST = [sum(map(sum, x)) for x in SOURCES], 300
ENDS = np.cumsum(SIZES)
SPANS = list(zip((ENDS - SIZES).tolist(), ENDS.tolist(), strict=True))
TEXT = text_of([x for own in SOURCES for x in own], lambda _: FIRST + np.repeat([0, 1, 2], SIZES))


def mixture(tokenizer, phases, **settings):
    return Batches(TEXT, tokenizer, examples(**settings), 1, False, SPANS, phases)


@pytest.mark.parametrize(
    "settings", [{}, {"pack": False}, {"length": 1024, "objective": "mlm"}], ids=str
)
def test_each_source_has_its_share_of_the_real_tokens(tokenizer, settings):
    batches = mixture(tokenizer, [Phase(0, (0.2, 0.5, 0.3))], **settings)
    rows = 700 if settings.get("pack", True) else 5000
    batch = batches.rows(0, rows)
    source_of_row = batch.mlm_targets[:, 0] - FIRST
    tokens = np.bincount(source_of_row, (batch.sequence_ids > 0).sum(axis=1))
    np.testing.assert_allclose(tokens / tokens.sum(), [0.2, 0.5, 0.3], atol=0.01)
    np.testing.assert_array_equal(tokens_by_source(batches.epochs.rows(0, rows), ENDS), tokens)


def test_a_row_is_the_same_however_it_is_reached(tokenizer):
    phases = [Phase(0, (0.2, 0.5, 0.3)), Phase(505, (0.6, 0.0, 0.4))]
    whole, part = mixture(tokenizer, phases).rows(0, 530), mixture(tokenizer, phases).rows(500, 30)
    for all_rows, some_rows in zip(whole, part, strict=True):
        np.testing.assert_array_equal(all_rows[500:], some_rows)


def test_each_source_goes_on_where_it_was_when_the_weights_change(tokenizer):
    phases = [Phase(0, (0.2, 0.5, 0.3)), Phase(100, (0.6, 0.0, 0.4)), Phase(200, (0.1, 0.9, 0.0))]
    mixed = mixture(tokenizer, phases).epochs
    starts = mixed.rows(0, 600).first[:, 0, 0]
    source_of_row = ENDS.searchsorted(starts, "right")
    assert 1 not in source_of_row[100:200]
    for number, alone in enumerate(mixed.sources):
        own = starts[source_of_row == number]
        np.testing.assert_array_equal(own, alone.rows(0, len(own)).first[:, 0, 0])


def test_the_counts_and_their_sample_follow_the_weights():
    record = {"sources": [{"train": size} for size in SIZES]}
    seen = weighted(Store(TEXT, TEXT, np.bincount(TEXT.tokens), record), (0.1, 0.0, 0.9))
    np.testing.assert_allclose(seen.counts[FIRST:] / sum(SIZES), [0.1, 0.0, 0.9])
    assert np.mean(seen.train.tokens == FIRST + 2) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_the_vocabulary_follows_the_weights(kind):
    english, korean = ENGLISH[:20_000].splitlines(), KOREAN[:3000].splitlines()

    def tokens(share):
        config = VocabConfig(vocab_size=900, vocab_type=kind)
        model = train_on_mixture([(share, english), (1 - share, korean)], config, 1, False)
        tokenizer = SentencePieceTokenizer(model, False)
        return np.array([len(tokenizer.encode_texts(x).ids) for x in (english, korean)])

    for_english, for_korean = tokens(0.9) / tokens(0.1)
    assert for_english < 0.98 < 1.02 < for_korean
