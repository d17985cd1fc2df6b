"""A linear model on the pooled states, as each family's stock classifier."""

import dataclasses

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import bertpre as api
from bertpre import storage
from bertpre.export import write_model
from bertpre.pretrained import open_model
from bertpre.run import EXPORT_MANIFEST, EXPORT_VERSION, ExportManifest
from bertpre.run.checkpoints import TaskSpec
from tests.export.test_families import FIRSTS, SECONDS, encoded, publish


def probabilities(model):
    return [row["probability_b"] for row in model.predict(FIRSTS, SECONDS)]


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        *((family, "mean") for family in ("roberta", "distilbert", "electra", "modernbert")),
        ("bert", "cls"),
    ],
)
def test_transformers_gives_our_probabilities_and_we_read_the_encoder_back(
    tmp_path, family, pooling
):
    theirs, tokenizer = publish(tmp_path / "m", family, "Model")
    start, rng, folder = open_model(tmp_path / "m"), np.random.default_rng(0), tmp_path / "export"
    head = {"weight": rng.standard_normal((2, 16)) / 4, "bias": rng.standard_normal(2)}
    weights = start.weights | {f"classifier.{k}": x.astype(np.float32) for k, x in head.items()}
    spec = TaskSpec("classification", ["a", "b"], options={"pooled_by": pooling})
    ours = dataclasses.replace(start, read_weights=weights.copy, task=spec)
    folder.mkdir()
    write_model(ours, folder, manifest := ExportManifest("huggingface", task_head=spec), [])
    storage.seal(folder, EXPORT_VERSION, dataclasses.asdict(manifest), EXPORT_MANIFEST)

    auto, inputs = transformers.AutoModelForSequenceClassification, encoded(tokenizer)
    stock, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = probabilities(api.Model(ours))
    assert np.ptp(expected) > 1e-3
    with torch.no_grad():
        assert stock(**inputs).logits.softmax(1)[:, 1].tolist() == pytest.approx(expected, abs=1e-5)
        in_half = stock.half()(**inputs).logits.softmax(1)[:, 1].tolist()
        states = theirs(**tokenizer(FIRSTS[0], return_tensors="pt"))[0]
    assert in_half == pytest.approx(expected, abs=0.02)
    assert probabilities(api.load(folder)) == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(api.load(folder).embed(FIRSTS[0]), states.mean(1), atol=1e-5)

    # Weights that were saved again may have been trained, so they are taken as they are.
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    assert open_model(folder).architecture.num_hidden_layers == stock.config.num_hidden_layers
    assert probabilities(api.load(folder)) == pytest.approx(expected, abs=1e-5)
