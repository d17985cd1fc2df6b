import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bertpre.dataset.sequences import Buckets, Encoding, cut_windows
from tests.helpers import ENGLISH


@pytest.mark.parametrize("columns", [1, 2])
def test_texts_and_pairs_are_framed_cut_and_padded_as_tokenizers_does_it(tokenizer, columns):
    words, sizes = ENGLISH.split(), np.random.default_rng(0).integers(1, 14, (columns, 60))
    texts = [[" ".join(words[size : 2 * size]) for size in column] for column in sizes]
    found = Encoding(tokenizer, 24).cut(texts).inputs(np.arange(60), 24)
    engine = tokenizers.Tokenizer.from_str(tokenizer.exported_spec())
    engine.enable_truncation(24)
    engine.enable_padding(length=24)
    expected = [engine.encode(*row) for row in zip(*texts, strict=True)]
    assert found.token_ids.tolist() == [x.ids for x in expected]
    assert found.type_ids.tolist() == [x.type_ids for x in expected]
    assert found.sequence_ids.tolist() == [x.attention_mask for x in expected]


@given(st.lists(st.integers(0, 60), min_size=1, max_size=4), st.integers(1, 12), st.integers(0, 11))
def test_each_token_belongs_to_the_window_with_most_context(lengths, size, overlap):
    found = cut_windows(np.array(lengths), size, overlap % size)
    assert (found.ends - found.starts).max() <= size
    for length, own in zip(lengths, found.by_text(), strict=True):
        for i in range(length):
            (owner,) = [x for x in own if found.best_starts[x] <= i < found.best_ends[x]]
            contexts = {x: min(i - found.starts[x], found.ends[x] - 1 - i) for x in own}
            assert contexts[owner] == max(contexts.values()) >= 0


def test_buckets_show_each_example_once_an_epoch_in_few_shapes():
    lengths = np.clip(np.random.default_rng(0).exponential(15, 5000).astype(int), 3, 128)
    buckets = Buckets(lengths, 32, seed=1)
    first, second = ([buckets(epoch * 157 + step) for step in range(157)] for epoch in (0, 1))
    for epoch in (first, second):
        assert sorted(i for batch, _ in epoch for i in batch if i >= 0) == list(range(5000))
        assert all(lengths[batch[batch >= 0]].max() <= length for batch, length in epoch)
    assert len({length for _, length in first + second}) <= 4
    assert np.mean([length for _, length in first]) < 0.3 * lengths.max()
    assert first[0][0].tolist() != second[0][0].tolist()


def test_buckets_have_more_shapes_where_padding_costs_more_than_compiling():
    lengths = np.repeat(np.arange(10, 90, 10), 3200)

    def shapes(cost):
        return Buckets(lengths, 8, 1, cost).shapes

    # One more shape saves 10 tokens for each of nearly 3,200 examples.
    assert shapes(20_000) == list(range(10, 90, 10))
    assert len(shapes(40_000)) <= 4


@pytest.mark.parametrize("count", [200, 3000])
def test_one_long_example_pads_no_other_step_and_the_rest_of_its_own_is_trimmed(count):
    lengths = np.r_[np.random.default_rng(0).exponential(15, count).astype(int) + 3, 8192]
    buckets = Buckets(lengths, 16, seed=1)
    for batch, length in map(buckets, range(5 * buckets.steps_in_epoch)):
        assert (
            length == 8192 if count in batch else lengths[batch[batch >= 0]].max() <= length <= 256
        )
    assert buckets.trimmed_sizes()[8192][0] == 128
    assert not Buckets(lengths[:-1], 16, seed=1).trimmed_sizes()


def test_a_run_with_time_for_one_shape_is_not_padded_to_its_one_long_example():
    lengths = np.r_[np.random.default_rng(0).integers(30, 101, 2000), 256]
    assert len(shapes := Buckets(lengths, 16, seed=1, usual_shapes=1).shapes) == 2
    assert shapes[0] <= 100
    assert Buckets(lengths[:-1], 16, seed=1, usual_shapes=1).shapes == [100]
