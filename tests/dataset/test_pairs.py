import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import HistGradientBoostingClassifier

from bertpre.dataset.packing import Epochs
from tests.helpers import examples, random_text, text_of


def pairs_of(plan, blocks=None):
    """[pairs, 2] A, [pairs, 2] B and the labels of one epoch."""
    found = [plan.block(number) for number in blocks or range(plan.blocks)]
    found = [block.widened(max(x.labels.shape[1] for x in found)) for block in found]
    first, second, labels = (np.concatenate(field) for field in zip(*found, strict=True))
    used = first[..., 1] > first[..., 0]
    return first[used], second[used], labels[used]


DOCUMENTS = st.lists(st.lists(st.integers(1, 50), min_size=1, max_size=20), min_size=1, max_size=12)


@pytest.mark.parametrize("longest_short_row", [0, 512])
@pytest.mark.parametrize("objective", ["mlm_nsp", "mlm_sop", "mlm"])
@given(DOCUMENTS, st.sampled_from([8, 16, 40]), st.booleans(), st.booleans())
def test_an_epoch_holds_each_token_once_in_pairs_that_fit(
    longest_short_row, objective, documents, length, pack, whole
):
    text = text_of(documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bertpre.dataset.packing._CHUNKS_IN_BLOCK", 3)
        patch.setattr("bertpre.dataset.packing._LONG_CHUNKS_IN_BLOCK", 5)
        patch.setattr("bertpre.dataset.packing._LONGEST_SHORT_ROW", longest_short_row)
        plan = Epochs(text, examples(length, objective=objective, pack=pack), 1, whole)
    first, second, labels = pairs_of(plan)
    segments = [segment for segment in [*first, *second] if segment[1] > segment[0]]
    assert sorted(token for x in segments for token in range(*x)) == text.tokens.tolist()
    assert not any(((x[0] < text.documents) & (text.documents < x[1])).any() for x in segments)
    assert (first[labels == 0, 1] == second[labels == 0, 0]).all()
    assert (first[labels == 1, 1] != second[labels == 1, 0]).all()
    rows = plan.rows(0, plan.rows_in_epoch)
    a, b = np.diff(rows.first)[..., 0], np.diff(rows.second)[..., 0]
    assert (a + b + 2 * (a > 0) + (b > 0)).sum(axis=1).max() <= length


@pytest.fixture(scope="module")
def text(tokenizer):
    return random_text(tokenizer, 800)


def test_half_of_the_pairs_follow_and_half_are_from_another_document(text):
    first, second, labels = pairs_of(Epochs(text, examples(), 1, False))
    assert (labels >= 0).mean() > 0.97
    assert labels[labels >= 0].mean() == pytest.approx(0.5, abs=0.005)
    document_of = lambda x: text.documents.searchsorted(x[:, 0], side="right")  # noqa: E731
    assert ((document_of(first) != document_of(second)) == (labels == 1))[labels >= 0].all()
    assert np.isin(second[:, 0], text.sentences).mean() > 0.9


def test_padded_pairs_are_whole_sentences(text):
    first, second, _ = pairs_of(Epochs(text, examples(pack=False), 1, True))
    split = np.isin(first[:, 1], text.sentences)
    assert split.mean() > 0.95  # the rest are a document's last sentence, alone
    assert np.isin([first[:, 0], second[:, 1]], text.sentences).all()


@pytest.mark.parametrize(
    ("objective", "whole"), [("mlm_nsp", False), ("mlm_nsp", True), ("mlm_sop", True)]
)
def test_neither_length_nor_truncation_gives_the_label_away(text, objective, whole):
    def forms_and_labels(seed):
        first, second, labels = pairs_of(Epochs(text, examples(objective=objective), seed, whole))
        a, b = np.diff(first)[:, 0], np.diff(second)[:, 0]
        edges = np.isin(np.hstack([first, second]), text.sentences)
        assert (labels >= 0).mean() > 0.75
        return np.column_stack([a, b, a + b, edges])[labels >= 0], labels[labels >= 0]

    model = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(*forms_and_labels(1))
    assert model.score(*forms_and_labels(2)) < 0.525


def test_short_seq_prob_is_the_share_of_short_pairs():
    text = text_of([[4] * 20_000] * 4)
    for share in (0.0, 0.3):
        first, second, _ = pairs_of(
            Epochs(text, examples(short_seq_prob=share, pack=False), 1, True)
        )
        assert ((np.diff(first) + np.diff(second)) < 122).mean() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("documents", [[[20, 9, 31] * 900], [[n] for n in range(8, 40)] * 30])
def test_one_document_or_one_sentence_documents_still_give_balanced_labels(documents):
    first, second, labels = pairs_of(Epochs(text_of(documents), examples(), 1, False))
    assert (labels >= 0).mean() > 0.8
    assert labels[labels >= 0].mean() == pytest.approx(0.5, abs=0.01)
    if len(documents) == 1:
        assert np.abs(first[labels == 1, 1] - second[labels == 1, 0]).min() > 128


def test_each_epoch_has_new_pairs(text):
    plan = Epochs(text, examples(), 1, False)
    first, again = ({*map(tuple, pairs_of(plan, [number])[0])} for number in (0, 1))
    assert len(first & again) < 0.15 * len(first)
