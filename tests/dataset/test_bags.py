import collections

import numpy as np
import pytest

from bertpre.dataset.bags import Bags
from bertpre.dataset.batches import Batches, log_frequencies
from bertpre.dataset.sizes import typical_document
from bertpre.dataset.store import Text
from tests.helpers import examples


def documents_with_words_of_their_own(tokenizer, lengths):
    rng, words = np.random.default_rng(0), np.flatnonzero(tokenizer.is_ordinary)
    own = words[: 9 * len(lengths)].reshape(-1, 9)
    tokens = np.concatenate([rng.choice(x, n) for x, n in zip(own, lengths, strict=True)])
    return Text(tokens, np.arange(0, len(tokens) + 1, 10), np.cumsum([0, *lengths])), own


@pytest.mark.parametrize("objective", ["mlm_nsp", "mlm"])
def test_a_bag_is_the_weighted_words_of_the_document_that_its_masks_are_in(tokenizer, objective):
    text, own = documents_with_words_of_their_own(tokenizer, [20, 150, 300, 900] * 6)
    frequencies = log_frequencies(np.bincount(text.tokens, minlength=len(tokenizer)))
    bags = Bags(Batches(text, tokenizer, examples(48, objective=objective), 1), frequencies)
    batch, sizes = bags.rows(0, 150), set()
    for row in range(150):
        read = batch.mlm_targets[row, batch.bag_members[row] > 0]
        if not len(read):
            assert not batch.bag_weights[row].any()
            continue
        (number,) = set(np.nonzero(np.isin(own, read))[0])  # also in a random pair
        document = text.tokens[slice(*text.documents[number : number + 2])]
        found = {i: x for i, x in zip(batch.bag_ids[row], batch.bag_weights[row], strict=True) if x}
        assert found.keys() == set(document)
        sizes.add(len(document))
        if len(document) <= 512:
            counts = collections.Counter(document).items()
            weights = {i: n**0.5 * 1e-3 / (1e-3 + np.exp(frequencies[i])) for i, n in counts}
            total = sum(weights.values())
            assert found == pytest.approx({i: x / total for i, x in weights.items()}, rel=1e-4)
    assert sizes >= {150, 900}
    assert all(np.array_equal(x[70:], y) for x, y in zip(batch, bags.rows(70, 80), strict=True))


def test_the_typical_document_is_that_of_the_median_token():
    assert typical_document(np.cumsum([0, 100, *[10] * 9])) == 100
    assert typical_document(np.cumsum([0, 100, *[10] * 11])) == 10
