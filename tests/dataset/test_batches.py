import itertools

import numpy as np
import pytest

from bertpre.config import VocabConfig
from bertpre.dataset.batches import Batches
from bertpre.dataset.store import Text
from bertpre.vocab.spiece import SentencePieceTokenizer, train_vocabulary
from tests.helpers import KOREAN, examples, random_text, text_of


@pytest.fixture(scope="module")
def text(tokenizer):
    return random_text(tokenizer, 300)


def unmasked(batch):
    ids, real = batch.token_ids.copy(), batch.mlm_weights > 0
    ids[np.nonzero(real)[0], batch.mlm_positions[real]] = batch.mlm_targets[real]
    return ids


def test_masking_is_15_percent_and_80_10_10_and_spares_special_tokens(text, tokenizer):
    batch = Batches(text, tokenizer, examples(), 1).rows(0, 1500)
    real = batch.mlm_weights > 0
    shown = np.take_along_axis(batch.token_ids, batch.mlm_positions, axis=1)[real]
    targets = batch.mlm_targets[real]
    assert real.sum() / (unmasked(batch) > 8).sum() == pytest.approx(0.15, abs=0.002)
    assert (shown == 4).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == targets).mean() == pytest.approx(0.1, abs=0.01)
    assert targets.min() > 8
    assert shown[shown != 4].min() > 8


def test_each_row_is_its_pairs_in_berts_layout_then_padding(text, tokenizer):
    batches = Batches(text, tokenizer, examples(short_seq_prob=0.5), 1)
    batch, plan = batches.rows(0, 40), batches.epochs.rows(0, 40)
    for row in range(40):
        expected = []
        for slot, (a, b) in enumerate(zip(plan.first[row], plan.second[row], strict=True)):
            if a[1] > a[0]:
                assert batch.cls_positions[row, slot] == len(expected)
                first = [5, *text.tokens[slice(*a)], 6]
                second = [*text.tokens[slice(*b)], 6] * bool(b[1] > b[0])
                expected += [
                    (x, i >= len(first), i, slot + 1) for i, x in enumerate(first + second)
                ]
        expected += [(0, 0, 0, 0)] * (128 - len(expected))
        found = [unmasked(batch), batch.type_ids, batch.position_ids, batch.sequence_ids]
        assert np.stack(found, axis=-1)[row].tolist() == np.array(expected).tolist()


def test_rows_depend_on_the_seed_and_their_numbers_alone(text, tokenizer):
    def rows(first, count, seed=1):
        return Batches(text, tokenizer, examples(), seed).rows(first, count)

    far = 200_000 * 32
    for whole, *halves in zip(rows(far, 8), rows(far, 3), rows(far + 3, 5), strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(halves))
    assert (rows(0, 8).token_ids != rows(0, 8, seed=2).token_ids).any()


def test_seeking_plans_one_block_however_far_it_goes(text, tokenizer):
    batches = Batches(text, tokenizer, examples(), 1)
    batches.rows(200_000 * 32, 1)
    assert batches.epochs.block.cache_info().misses == 1


@pytest.mark.parametrize("length", [128, 512])
@pytest.mark.parametrize(
    ("documents", "sentences", "words"),
    [(300, (5, 60), (5, 45)), (4000, (1, 3), (4, 25)), (1500, (3, 4), (23, 25))],
    ids=["articles", "short", "just over half a row"],
)
def test_rows_are_98_percent_full(tokenizer, length, documents, sentences, words):
    batches = Batches(
        random_text(tokenizer, documents, sentences, words), tokenizer, examples(length), 1
    )
    assert (batches.rows(0, batches.epochs.rows_in_epoch).sequence_ids > 0).mean() >= 0.98


@pytest.mark.parametrize("objective", ["mlm", "mlm_nsp"])
@pytest.mark.parametrize("length", [2048, 8192])
def test_long_rows_of_short_texts_waste_no_slots(tokenizer, length, objective):
    text = random_text(tokenizer, 40_000, (1, 3), (2, 12))
    batches = Batches(text, tokenizer, examples(length, objective=objective), 1)
    batch = batches.rows(0, batches.epochs.rows_in_epoch)
    texts = batch.sequence_ids.max(axis=1)
    assert (batch.sequence_ids > 0).mean() > 0.98
    assert batch.mlm_weights.mean() > 0.98
    assert batch.mlm_weights.sum() / (unmasked(batch) > 8).sum() == pytest.approx(0.15, abs=0.002)
    assert texts.min() > length / 16
    assert batch.cls_positions.shape[1] <= (1 if objective == "mlm" else 1.1 * texts.mean())


def test_documents_that_fit_a_long_row_stay_whole_in_every_block(tokenizer, monkeypatch):
    monkeypatch.setattr("bertpre.dataset.packing._LONG_CHUNKS_IN_BLOCK", 40)
    sizes = np.random.default_rng(0).lognormal(5.5, 1.3, 2000).astype(int) // 10 + 1
    text = text_of([[10] * size for size in sizes], lambda n: np.full(n, 300))
    batches = Batches(text, tokenizer, examples(2048, objective="mlm"), 1)
    epochs = batches.epochs
    found = {tuple(x) for n in range(epochs.blocks) for x in epochs.block(n).first.reshape(-1, 2)}
    long = [(a, b) for a, b in itertools.pairwise(text.documents) if 256 < b - a <= 2046]
    assert epochs.blocks > 2 and len(long) > 500 and found >= set(long)
    assert (batches.rows(0, epochs.rows_in_epoch).sequence_ids > 0).mean() > 0.98


@pytest.mark.parametrize(
    "sample",
    [
        KOREAN,
        "島へ行く船は朝の七時に出ます。冬はまだ暗いので、客は待合室で待ちます。",
        "เรือไปเกาะออกตอนเจ็ดโมงเช้าในฤดูหนาวท้องฟ้ายังมืดอยู่",
    ],
    ids=["korean", "japanese", "thai"],
)
def test_whole_word_masking_takes_the_asked_share_and_no_long_runs(sample):
    model = train_vocabulary(sample.splitlines(), VocabConfig(vocab_size=700), 1)
    tokenizer = SentencePieceTokenizer(model, False)
    ids = tokenizer.encode_corpus([" " + sample * (60_000 // len(sample))]).ids
    text = Text(ids, np.array([0, len(ids)]), np.array([0, len(ids)]))
    config = examples(do_whole_word_mask=True, objective="mlm")
    batch = Batches(text, tokenizer, config, 1).rows(0, 200)
    ids, real = unmasked(batch), batch.mlm_weights > 0
    assert real.sum() / (ids > 8).sum() == pytest.approx(0.15, abs=0.01)
    chosen = np.zeros(ids.shape, bool)
    chosen[np.nonzero(real)[0], batch.mlm_positions[real]] = True
    runs = np.lib.stride_tricks.sliding_window_view(chosen, 14, axis=1).all(axis=-1)
    assert runs.any(axis=1).mean() < 0.1
    if sample == KOREAN:
        inside = np.array([piece.isalpha() for piece in tokenizer.tokens])[ids] & (
            np.roll(ids, 1) > 8
        )
        assert (chosen == np.roll(chosen, 1))[inside].mean() > 0.995
