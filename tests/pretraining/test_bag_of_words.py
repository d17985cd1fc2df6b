import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from scipy.special import log_softmax

from bertpre.dataset.batches import Batches, log_frequencies
from bertpre.models.architecture import Tokens
from bertpre.models.bert_init import classic_weights
from bertpre.models.numpy_ops import NumpyOps
from bertpre.pretraining.objective import PretrainingObjective
from bertpre.run import Run
from tests.helpers import SAMPLE, SMALL, last_weights, random_text, records, resolved, succeeds
from tests.train.line import cpus


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_the_loss_is_the_cross_entropy_of_the_bag_under_the_mean_state(tokenizer, architecture):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_seq_length": 24, "objective": "mlm"}
    plan = resolved(
        vocab_size=len(tokenizer), architecture=architecture, bow_loss_weight=2, **sizes
    )
    text = random_text(tokenizer, 30, (1, 9), (2, 12))
    batches = Batches(text, tokenizer, plan.config.examples, 1)
    frequencies = log_frequencies(np.bincount(text.tokens, minlength=len(tokenizer)))
    objective = PretrainingObjective(plan, cpus(1, "float32"), batches, batches, frequencies)
    objective.network.set_weights(weights := classic_weights(objective.network.shapes, 0.5, 1))
    batch = objective.batch(0, 0, 5)
    found = (
        objective.sums(batch, None, tf.constant(0))["bow_loss"]
        / objective.counts(batch)["bow_loss"]
    )

    states, losses = plan.model.encode(NumpyOps(weights), Tokens(*batch[:4])), []
    prior = frequencies - np.log(1 + 1000 * np.exp(frequencies))
    for row in range(5):
        mean = states[row, batch.mlm_positions[row, batch.bag_members[row] > 0]].mean(axis=0)
        logits = weights[plan.model.token_table] @ weights["bag_of_words.weight"] @ mean + prior
        losses.append(-log_softmax(logits)[batch.bag_ids[row]] @ batch.bag_weights[row])
    assert float(found) == pytest.approx(np.mean(losses), rel=1e-5)
    assert objective.loss_weights["bow_loss"] == 2


def test_long_documents_get_it_by_default_and_its_weight_stays_out_of_the_export(trained):
    assert all(record["bow_loss"] > 0 for record in records(trained, "train"))
    learned = last_weights(trained)["bag_of_words.weight"]
    assert np.abs(learned - np.diag(learned.diagonal())).max() > 0
    exported = safetensors.numpy.load_file(trained / "export" / "model.safetensors")
    assert exported.keys() == last_weights(trained).keys() - {"bag_of_words.weight"}


def test_documents_that_fit_a_sequence_do_not(tmp_path):
    lines = [line[:20] for line in (SAMPLE / "english.txt").read_text().split(". ") if line.strip()]
    (tmp_path / "short.txt").write_text("\n".join(lines))
    flags = {"input_file": tmp_path / "short.txt", "document_separator": "line"}
    succeeds("pretrain", *SMALL, output_dir=tmp_path / "run", num_train_steps=1, **flags)
    assert Run(tmp_path / "run").manifest.settings["bow_loss_weight"] == 0
    assert "bag_of_words.weight" not in last_weights(tmp_path / "run")


def test_a_dry_run_knows_it_before_the_text_is_prepared(tmp_path):
    done = succeeds("pretrain", "--dry_run", *SMALL, input_file=SAMPLE, output_dir=tmp_path / "run")
    assert "bow_loss_weight = 1.0" in done.out
