"""The check before the first step. A CPU stands in for the GPU, and the faults are injected."""

import logging

import numpy as np
import pytest
import tensorflow as tf

from bertpre.config import DeviceConfig
from bertpre.dataset.batches import Batches
from bertpre.dataset.sequences import TaskBatch
from bertpre.errors import TrainingError, UserError
from bertpre.models import attention
from bertpre.models.agreement import WHOLE, disagreement, gradient_errors
from bertpre.pretraining.objective import PretrainingObjective
from bertpre.train import check, devices
from bertpre.train.step import TrainStep
from tests.helpers import SAMPLE, random_text, refusal, resolved, succeeds
from tests.train.line import Line, cpus, line_settings

SETTINGS = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
SETTINGS |= {"num_hidden_layers": 1, "max_seq_length": 24, "train_batch_size": 4}
SETTINGS |= {"hidden_dropout_prob": 0.1, "max_eval_sequences": 1}


@pytest.fixture
def checked(tokenizer, monkeypatch, caplog):
    """Checks a step of pretraining, or of another objective, and gives the objective."""
    monkeypatch.setattr(logging.getLogger("bertpre"), "propagate", True)
    monkeypatch.setattr(check, "_TOKENS", 48)  # two rows, and two empty ones
    caplog.set_level(logging.INFO, "bertpre")

    def run(kind=None, replicas=1, precision="bfloat16", **settings):
        cards = cpus(replicas, precision)
        cards.capability = (9, 0)
        if kind:
            plan, objective = line_settings(attention="plain"), kind(cards)
        else:
            plan = resolved(vocab_size=len(tokenizer), **SETTINGS | settings)
            batches = Batches(random_text(tokenizer, 20), tokenizer, plan.config.examples, 1)
            frequencies = np.zeros(len(tokenizer), np.float32)
            objective = PretrainingObjective(plan, cards, batches, batches, frequencies)
        check.check_step(TrainStep(objective, cards, plan), objective, plan, cards)
        return objective

    return run


def scaled_gradient(x, factor):
    return tf.stop_gradient(x - factor * x) + factor * x


@pytest.fixture
def fuse(monkeypatch):
    """Puts the formula in cuDNN's place, with the queries' gradient times a factor."""

    def install(factor):
        def formula(queries, keys, values, sees):
            scores = scaled_gradient(queries, factor) @ tf.linalg.matrix_transpose(keys)
            sees = tf.repeat(sees[:, 0], queries.shape[0] // sees.shape[0], axis=0)
            return tf.nn.softmax(tf.where(sees, scores * keys.shape[2] ** -0.5, -3e4)) @ values

        monkeypatch.setattr(attention, "fused_attention", formula)
        monkeypatch.setattr("bertpre.models.tensorflow_ops.is_compiled", lambda: True)

    return install


@pytest.mark.usefixtures("compiled")
def test_fused_attention_that_does_not_compile_gives_way_to_plain(checked, caplog):
    assert not checked().network.fuses_attention  # a CPU has no cuDNN
    assert "goes on with plain attention" in caplog.text
    assert "__cudnn$fmha" in caplog.text
    assert "Attention is plain." in caplog.text


def test_sound_fused_attention_stays_on_and_a_long_row_is_thinned(
    checked, fuse, caplog, monkeypatch
):
    fuse(1)
    monkeypatch.setattr(check, "_LONGEST_ROW", 64)
    assert checked(architecture="modernbert", max_seq_length=150).network.fuses_attention
    assert "Attention is fused." in caplog.text


def test_a_wrong_gradient_in_fused_attention_is_named_and_left_out(checked, fuse, caplog):
    fuse(1.5)
    assert not checked().network.fuses_attention
    assert "% for bert.encoder.layer.0.attention.self.query.weight" in caplog.text


def test_fused_attention_that_was_asked_for_stops_the_run_instead(checked, fuse):
    fuse(np.nan)
    with pytest.raises(TrainingError, match="failed its check: the gradient is not finite"):
        checked(attention="fused")


def test_all_go_on_without_fused_attention_if_another_worker_finds_it_wrong(
    checked, caplog, monkeypatch
):
    others = iter([1, 0])
    monkeypatch.setattr(check._Check, "_own_fault", lambda _: None)
    monkeypatch.setattr(devices.Devices, "add_up", lambda _, values: [values[0] + next(others)])
    assert not checked().network.fuses_attention
    assert "another worker found it wrong" in caplog.text


def faulty(fault, replica=0):
    """An objective whose loss passes through `fault` on one replica, but not on the host."""

    class Faulty(Line):
        def sums(self, batch, key, step):
            loss = super().sums(batch, key, step)["loss"]
            if tf.executing_eagerly():
                return {"loss": loss}
            here = tf.distribute.get_replica_context().replica_id_in_sync_group
            return {"loss": tf.where(tf.equal(here, replica), fault(loss), loss)}

    return Faulty


@pytest.mark.parametrize(
    ("fault", "replica", "said"),
    [
        (lambda x: scaled_gradient(x, 1.25), 1, "the gradient is off by 25% for"),
        (lambda x: x + tf.stop_gradient(0.1 * x), 0, "the loss is"),
    ],
)
def test_a_wrong_plain_step_on_any_device_stops_with_a_bug_report(checked, fault, replica, said):
    facts = rf"(?s)did not start: {said}.*bug report.*TensorFlow {tf.__version__}.*\(9, 0\)"
    with pytest.raises(TrainingError, match=facts):
        checked(faulty(fault, replica), replicas=2)


def test_an_overflow_under_the_first_loss_scale_is_no_fault(checked, caplog):
    def through_float16(loss):  # its gradient there is 2**15 / 48 times 2**10, past 65,504
        return tf.cast(tf.cast(loss / 2**10, tf.float16), tf.float32) * 2**10

    checked(faulty(through_float16), precision="float16")
    assert "The gradient is within 0.0%" in caplog.text


def test_a_run_checks_its_step_before_it_resumes(run, monkeypatch):
    def as_a_gpu(self, *arguments, make=devices.Devices.__init__):
        make(self, *arguments)
        self.capability = (9, 0)

    monkeypatch.setattr(devices.Devices, "__init__", as_a_gpu)
    said = succeeds("train", output_dir=run, num_train_steps=41, precision="float32").err
    assert said.index("plain, not fused: it needs 16 bits") < said.index("Resuming from step 40")


def test_fused_attention_is_refused_before_any_work_where_it_does_not_apply(tmp_path):
    flags = {"input_file": SAMPLE, "output_dir": tmp_path / "run"}
    assert "it needs a GPU" in refusal("pretrain", "--attention=fused", **flags)
    assert not (tmp_path / "run").exists()
    card = devices.Devices(DeviceConfig(precision="bfloat16"))
    card.capability = (9, 0)
    with pytest.raises(UserError, match="this one is 20"):
        check.why_not_fused("fused", resolved(preset="toy").model, card)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (np.arange(12)[None], [[0, 3, 6, 9]]),  # tags
        (np.array([[[4, 11], [-1, -1]]]), [[[1, 3], [-1, -1]]]),  # answers
        (np.arange(9)[None], np.arange(9)[None]),  # labels
    ],
)
def test_thinning_keeps_each_packed_text_and_moves_the_targets_along(targets, expected):
    places, texts = np.tile(np.arange(6), 2)[None, None], np.repeat([1, 2], 6)[None, None]
    batch = check.thinned(TaskBatch(places, places, places, texts, targets), 4)
    assert batch.position_ids.tolist() == [[[0, 1, 0, 1]]]
    assert batch.sequence_ids.tolist() == [[[1, 1, 2, 2]]]
    np.testing.assert_array_equal(batch.targets, expected)


def test_rounding_passes_even_where_the_gradient_is_zero_and_one_wrong_weight_does_not():
    rng = np.random.default_rng(0)
    expected = {f"layer{i}": rng.normal(size=(30, 30)) for i in range(100)} | {"bias": np.zeros(30)}
    found = {name: x * 1.03 + rng.normal(0, 0.003, x.shape) for name, x in expected.items()}
    errors = gradient_errors(found, expected)
    assert errors[WHOLE] == pytest.approx(0.03, abs=0.001)
    assert disagreement(errors) is None
    errors = gradient_errors(found | {"layer7": 1.3 * expected["layer7"]}, expected)
    assert disagreement(errors) == "the gradient is off by 30% for layer7"
    assert disagreement(errors, rounding=errors) is None
