import numpy as np
import pytest
import torch
import transformers

from bertpre.dataset.sequences import Encoding, PackedExamples
from bertpre.models.architecture import Tokens
from bertpre.models.heads import PoolingHead
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretrained import open_model

TRIPLETS = [
    (
        "When?",
        "The ferry leaves in the morning, if the wind allows it.",
        "Tomatoes like warm soil.",
    ),
    ("What do tomatoes like?", "Light.", "배가 늦는다."),
]
POOLS = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "cls": lambda x: x[0]}


@pytest.mark.parametrize("pooling", POOLS)
def test_packed_texts_get_the_vectors_that_transformers_gives_each_alone(trained, pooling):
    texts, start = [x for row in TRIPLETS for x in row], open_model(str(trained))
    sequences = Encoding(start.tokenizer, start.max_length).cut([texts])
    examples = PackedExamples(sequences, np.ones((2, 4), np.float32), 3)
    batch = examples.batch(np.array([0, 1, -1]), examples.sizes.max())
    assert batch.sequence_ids[0].all() and not batch.sequence_ids[2].any()

    tokens = Tokens(*(x[:, 0] for x in batch[:4]))
    found = PoolingHead(pooling).by_text(NumpyOps(start.weights), start.architecture, tokens, 3)
    assert np.isfinite(found).all()

    theirs = transformers.AutoModel.from_pretrained(trained / "export").requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "export")
    for text, vector in zip(texts, found[:2].reshape(6, -1), strict=True):
        states = theirs(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].numpy()
        np.testing.assert_allclose(vector, POOLS[pooling](states), atol=1e-4)
