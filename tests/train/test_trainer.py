import errno
import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bertpre.run import Run
from bertpre.train.step import TrainStep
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
    keys = {"tokens", "seconds", "mlm_loss", "nsp_loss", "mlm_accuracy", "nsp_accuracy"}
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


def test_one_bad_step_is_skipped_and_a_run_of_them_stops_at_the_last_good_checkpoint(
    run, monkeypatch
):
    batch = PretrainingTask.batch

    def poisoned(self, step, first, count):
        rows = batch(self, step, first, count)
        rows.mlm_weights[0, 0] *= np.inf if step == 42 or step >= 52 else 1
        return rows

    monkeypatch.setattr(PretrainingTask, "batch", poisoned)
    done = bertpre("train", output_dir=run, num_train_steps=200, eval_steps=100)
    assert done.code == 1
    assert "The last good checkpoint, of step 50, is kept" in done.err
    assert "<h1>Diverged</h1>" in (run / "report.html").read_text("utf-8")
    assert Run(run).checkpoints.latest().state.skipped_steps == 1
    assert all(np.isfinite(array).all() for array in last_weights(run).values())


def test_ten_bad_steps_in_a_row_stop_the_run_even_within_one_log_interval(run, monkeypatch):
    batch = PretrainingTask.batch

    def poisoned(self, step, first, count):
        rows = batch(self, step, first, count)
        rows.mlm_weights[0, 0] *= np.inf if 42 <= step < 57 else 1
        return rows

    monkeypatch.setattr(PretrainingTask, "batch", poisoned)
    flags = {"num_train_steps": 80, "log_steps": 20, "save_checkpoints_steps": 20}
    done = bertpre("train", output_dir=run, **flags)
    assert (done.code, "15 gradients in a row" in done.err) == (1, True)


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(trained, run, monkeypatch):
    def fill_disk(arrays, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_disk)
    done = bertpre("train", output_dir=run, num_train_steps=50)
    assert done.code == 1
    assert "No space left on device). The earlier ones are whole" in done.err
    assert_same_weights(last_weights(run), last_weights(trained))
    assert not list(run.glob("checkpoints/.*"))


def test_running_out_of_memory_names_the_flags(run, monkeypatch):
    def exhausted(*arguments):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    monkeypatch.setattr(TrainStep, "__call__", exhausted)
    assert "--gradient_accumulation_steps" in refusal("train", output_dir=run, num_train_steps=50)


def test_a_full_disk_is_not_called_a_lack_of_memory(run, monkeypatch):
    def exhausted(*arguments):
        raise tf.errors.ResourceExhaustedError(None, None, "events; No space left on device")

    monkeypatch.setattr(TrainStep, "__call__", exhausted)
    done = bertpre("train", output_dir=run, num_train_steps=50)
    assert (done.code, "memory" in done.err) == (1, False)


def test_two_tokens_at_batch_one_give_a_finite_loss(tmp_path):
    (tmp_path / "f").write_text("a a")
    flags = {"train_batch_size": 1, "num_train_steps": 2, "vocab_type": "bpe"}
    done = succeeds(
        "pretrain", *SMALL, input_file=tmp_path / "f", output_dir=tmp_path / "run", **flags
    )
    assert "2 tokens to train on" in done.err
    assert np.isfinite(records(tmp_path / "run", "train")[-1]["mlm_loss"])


def test_another_length_rate_and_objective_need_no_new_store_and_minutes_fit_the_schedule(
    run, monkeypatch
):
    ticks = itertools.count(step=1 / 64)  # so that a busy machine takes as many steps
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=ticks.__next__))
    shutil.rmtree(run / "checkpoints")
    flags = {"max_seq_length": 20, "masked_lm_prob": 0.4, "objective": "mlm", "num_warmup_steps": 2}
    succeeds(
        "train",
        output_dir=run,
        max_minutes=0.02,
        eval_steps=10**6,
        save_checkpoints_steps=10**6,
        **flags,
    )
    train = records(run, "train")
    assert train[-2]["seconds"] < 1.2 <= train[-1]["seconds"]
    assert train[-1]["tokens"] <= train[-1]["step"] * 8 * 20
    assert train[-1]["nsp_loss"] is None
    assert train[-1]["learning_rate"] < 0.2 * max(x["learning_rate"] for x in train)


def test_early_stopping_and_the_plateau_schedule_follow_the_heldout_loss(run, monkeypatch):
    evaluate = PretrainingTask.evaluate
    monkeypatch.setattr(
        PretrainingTask, "evaluate", lambda self: evaluate(self) | {"mlm_loss": 99.0}
    )
    flags = {"output_dir": run, "num_train_steps": 500, "eval_steps": 5, "learning_rate": 0.001}
    flags |= {
        "schedule": "plateau",
        "schedule_args": "patience=1",
        "callbacks": "early_stopping(patience=4)",
    }
    assert "Stopping early" in succeeds("train", **flags).err
    state = Run(run).checkpoints.latest().state
    evaluations = (state.step - 40) // 5
    assert state.evaluations_without_best == 4
    assert state.rate_reduction == 0.5**evaluations
    assert records(run, "train")[-1]["learning_rate"] == pytest.approx(
        0.001 * 0.5 ** (evaluations - 1)
    )
    assert "This run is finished" in succeeds("train", **flags).err
    assert Run(run).checkpoint().state.step == state.best_step < state.step
