"""The trainer on a real model, through the command line."""

import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bertpre.pretraining.objective import PretrainingObjective
from bertpre.run import Run
from tests.helpers import (
    SAMPLE,
    SMALL,
    assert_same_weights,
    bertpre,
    last_weights,
    records,
    refusal,
    succeeds,
)


def test_a_run_learns_and_logs_its_loss_beside_the_unigram_baseline(trained):
    train, evaluations = records(trained, "train"), records(trained, "eval")
    assert [record["step"] for record in train] == list(range(5, 41, 5))
    assert [record["step"] for record in evaluations] == [0, 20, 40]
    keys = {"tokens", "seconds", "mlm_loss", "nsp_loss", "nsp_accuracy"}
    assert all(keys <= record.keys() for record in train + evaluations)
    assert 0.95 * 40 * 8 * 48 < train[-1]["tokens"] <= 40 * 8 * 48
    # The first batches are the harder ones by 0.07, which a model that learns nothing shows too.
    assert np.mean([x["mlm_loss"] for x in train[4:]]) < train[0]["mlm_loss"] - 0.13
    assert evaluations[0]["mlm_loss"] == pytest.approx(evaluations[0]["frequency_loss"], abs=0.2)
    printed = trained.with_name("stdout").read_text()
    assert f"{evaluations[-1]['mlm_loss']:.2f}" in printed
    assert f"baseline is {evaluations[-1]['frequency_loss']:.2f}" in printed


def test_a_damaged_checkpoint_falls_back_and_ends_in_the_same_weights(trained, run):
    newest = run / "checkpoints" / "step-00000040" / "model.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"x")
    done = succeeds("train", output_dir=run)
    assert f"{newest} is missing, truncated or altered. Falling back to step 30" in done.err
    assert_same_weights(last_weights(run), last_weights(trained))
    assert [x["mlm_loss"] for x in records(run, "train")] == [
        x["mlm_loss"] for x in records(trained, "train")
    ]
    events = EventAccumulator(str(run / "tensorboard" / "train")).Reload().Scalars("mlm_loss")
    assert [event.step for event in events] == list(range(5, 41, 5))


def test_a_run_with_no_whole_checkpoint_is_not_started_over(run):
    for path in run.glob("checkpoints/*/state.json"):
        path.write_text(path.read_text().replace('"skipped_steps": 0', '"skipped_steps": 1'))
    assert "Every checkpoint is damaged" in refusal("train", output_dir=run)


def test_a_finished_run_says_so_and_resumes_with_more_steps(trained, run):
    flags = {"input_file": SAMPLE, "output_dir": run}
    assert "This run is finished" in succeeds("pretrain", *SMALL, **flags).err
    assert records(run, "train") == records(trained, "train")
    (run / "export" / "notes.txt").write_text("mine")
    done = succeeds("pretrain", *SMALL, **flags, num_train_steps=80)
    assert "Resuming from step 40, after" in done.err
    best = min(records(run, "eval")[1:], key=lambda record: record["mlm_loss"])["step"]
    assert Run(run).checkpoints.steps() == sorted({best, 60, 70, 80})
    assert json.loads((run / "export" / "bertpre.json").read_text())["step"] == 80
    assert (run / "export.old1" / "notes.txt").read_text() == "mine"


def test_a_run_that_diverges_fails_and_its_report_says_so(run, monkeypatch):
    batch = PretrainingObjective.batch

    def poisoned(self, step, first, count):
        rows = batch(self, step, first, count)
        rows.mlm_weights[0, 0] = np.inf
        return rows

    monkeypatch.setattr(PretrainingObjective, "batch", poisoned)
    done = bertpre("train", output_dir=run, num_train_steps=200)
    assert (done.code, "The last good checkpoint, of step 40, is kept" in done.err) == (1, True)
    assert "<h1>Diverged</h1>" in (run / "report.html").read_text("utf-8")


def test_the_sampled_softmax_learns_as_the_exact_one_does(trained, run):
    shutil.rmtree(run / "checkpoints")
    succeeds("train", output_dir=run, softmax_samples=200)
    sampled, exact = ([x["mlm_loss"] for x in records(y, "eval")] for y in (run, trained))
    assert sampled[0] == exact[0]  # an evaluation is never sampled
    assert sampled[-1] != exact[-1]
    assert sampled[0] - sampled[-1] == pytest.approx(exact[0] - exact[-1], rel=0.2)
    sampled, exact = ([x["mlm_loss"] for x in records(y, "train")] for y in (run, trained))
    assert sampled == pytest.approx(exact, abs=0.03)


def test_two_tokens_at_batch_one_give_a_finite_loss(tmp_path):
    (tmp_path / "f").write_text("a a")
    flags = {"train_batch_size": 1, "num_train_steps": 2, "vocab_type": "bpe"}
    done = succeeds(
        "pretrain", *SMALL, input_file=tmp_path / "f", output_dir=tmp_path / "run", **flags
    )
    assert "2 tokens to train on" in done.err
    assert np.isfinite(records(tmp_path / "run", "train")[-1]["mlm_loss"])


def test_another_length_masking_rate_and_objective_need_no_new_store(run):
    shutil.rmtree(run / "checkpoints")
    flags = {"max_seq_length": 20, "masked_lm_prob": 0.4, "objective": "mlm"}
    succeeds("train", output_dir=run, num_train_steps=5, **flags)
    (record,) = records(run, "train")
    assert 0.9 * 5 * 8 * 20 < record["tokens"] <= 5 * 8 * 20
    assert record["nsp_loss"] is None


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--optimizer=adamww", "Did you mean adamw?"),
        ("--schedule_args=decay_fracton=0.5", "Did you mean decay_fraction?"),
        ("--callbacks=early_stoping", "Did you mean early_stopping?"),
    ],
)
def test_a_mistyped_name_is_refused_before_any_work(tmp_path, flag, message):
    assert message in refusal("pretrain", flag, input_file=SAMPLE, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
