"""The lexical start, as transformers computes it, beside scikit-learn's TF-IDF."""

import dataclasses

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sklearn.preprocessing import normalize

from bertpre import api
from bertpre.dataset.sequences import Encoding
from bertpre.errors import UserError
from bertpre.pretrained import PretrainedModel, open_model
from bertpre.run import Run
from bertpre.tasks import make_task
from bertpre.tasks.search import lexical_similarities
from bertpre.tasks.search_start import lexical_weights, starts_lexically
from tests.helpers import ENGLISH, records, succeeds
from tests.models.twins import their_outputs, twins

WORDS = [x for x in ENGLISH.lower().split() if x.isalpha()]


def overlapping_pairs(count):
    """Texts of 8 words, and how many of those they share."""
    rng = np.random.default_rng(0)
    shared, drawn = rng.integers(9, size=count).tolist(), rng.choice(WORDS, (count, 16))
    seconds = [
        " ".join(rng.permutation(x[8 - n :][:8])) for x, n in zip(drawn, shared, strict=True)
    ]
    return [" ".join(x[:8]) for x in drawn], seconds, shared


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_mean_state_is_a_sum_of_token_vectors_that_follows_tfidf(trained, family):
    tokenizer, (firsts, seconds, _) = open_model(trained).tokenizer, overlapping_pairs(60)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 240, "max_position_embeddings": 64}
    model, weights, theirs = twins(family=family, **sizes, num_hidden_layers=2)
    start = PretrainedModel("m", model, tokenizer, 64, weights.copy)
    texts = Encoding(tokenizer, 64).cut([firsts + seconds])
    weights |= lexical_weights(start, texts.ids, 0)
    own = {name: weights[name] for name in model.encoder_shapes()}
    stored = model.write_weights(own, "Model", tokenizer.special)
    stored = {k.removeprefix("bert.").removeprefix("model."): v for k, v in stored.items()}
    loaded = theirs.load_state_dict({k: torch.tensor(v) for k, v in stored.items()}, strict=False)
    assert not loaded.unexpected_keys

    tokens = texts.inputs(np.arange(120), int(texts.lengths.max()))
    states, is_real = (
        their_outputs(theirs, model, tokens)[0].numpy(),
        tokens.sequence_ids[..., None],
    )
    vectors = normalize((states * is_real).sum(axis=1))
    rows = weights[model.token_table][tokens.token_ids, :224]  # without the filler
    np.testing.assert_allclose(vectors[:, :224], normalize((rows * is_real).sum(axis=1)), atol=1e-4)
    cosines = (vectors[:60] * vectors[60:]).sum(axis=1)
    assert np.corrcoef(cosines, lexical_similarities(firsts, seconds))[0, 1] > 0.9

    table = weights[model.token_table][:, :224]
    small, capital = table[[tokenizer.tokens.index(x) for x in ("▁the", "▁The")]]
    np.testing.assert_allclose(*normalize([small, capital]), atol=1e-4)
    assert np.linalg.norm(small) < 0.3 * np.median(np.linalg.norm(table, axis=1))


def test_only_a_briefly_pretrained_model_starts_so_unasked(trained):
    run = Run(trained)
    brief = open_model(run.export)
    assert brief.scratch_tokens == run.checkpoint().state.tokens > 0
    assert starts_lexically(PretrainedModel.from_checkpoint(run, run.checkpoint()), None)
    assert not starts_lexically(brief, False)
    for tokens in (None, 10**9):
        other = dataclasses.replace(brief, scratch_tokens=tokens)
        assert not starts_lexically(other, None)
        assert starts_lexically(other, True)
    embeds = dataclasses.replace(brief, sentence_options={"pooling": "mean"})
    assert not starts_lexically(embeds, None)
    with pytest.raises(UserError, match="vectors of its own"):
        starts_lexically(embeds, True)


def test_scored_pairs_are_ranked_well_from_step_0_and_by_the_export(trained, tmp_path):
    rows = [",".join(map(str, x)) for x in zip(*overlapping_pairs(300), strict=True)]
    (pairs := tmp_path / "pairs.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]))
    flags = {"task": "embedding", "train_file": pairs, "output_dir": (run := tmp_path / "run")}
    done = succeeds("finetune", model=trained, **flags, num_train_steps=4)
    assert "are replaced" in done.err and "the lexical start has" in done.out
    assert records(run, "eval")[0]["spearman"] > 0.7
    tuned, texts = open_model(run), ["The ferry is late.", ""]
    assert make_task(tuned.task).baseline_name == "TF-IDF's cosine"
    assert tuned.task.options["lexical_start"]
    assert not starts_lexically(tuned, None)
    found = SentenceTransformer(str(run / "export")).encode(texts)
    np.testing.assert_allclose(found, api.load(run).embed(texts), atol=1e-4)

    # A file to search has another score and baseline. Its first row was trained on.
    firsts, seconds, _ = overlapping_pairs(300)
    asked = [(firsts[0], seconds[0]), *((f"{x} now", f"{x} then") for x in seconds[1:40])]
    simple = api.load(run).evaluate([{"query": a, "document": b} for a, b in asked])["baseline"]
    assert (simple["name"], simple["metric"]) == ("BM25", "ndcg_at_10")
    assert simple["ndcg_at_10"] > 0.9
