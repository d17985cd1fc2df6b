"""The loop and its faults, on an objective of two variables."""

import contextlib
import errno
import itertools
import logging
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from bertpre import report, stage
from bertpre.errors import Stopped, TrainingError, UserError
from bertpre.run import Run
from bertpre.run.checkpoints import PretrainingManifest
from bertpre.run.timer import Timer, now
from bertpre.train.devices import device_errors_explained
from bertpre.train.step import TrainStep
from tests.helpers import assert_same_weights, last_weights, records
from tests.train.line import Line, by_hand, cpus, line_settings


@pytest.fixture
def folder(tmp_path):
    return Run(tmp_path)


@pytest.fixture
def fit(folder, monkeypatch, caplog, request):
    """Trains or resumes, and gives the last state. Notices go to `caplog`."""
    monkeypatch.setattr(report, "kept_up_to_date", lambda *_: contextlib.nullcontext(lambda: None))
    monkeypatch.setattr(logging.getLogger("bertpre"), "propagate", True)
    caplog.set_level(logging.INFO, "bertpre")

    def train(replicas=1, bad_steps=(), scores=None, waited=0, **settings):
        resolved, devices = line_settings(**settings), cpus(replicas)
        timer = Timer(resolved.budget.minutes, now(), folder.seconds_waited)
        if waited:  # for imports and data
            request.getfixturevalue("time").spend(waited)
        manifest = PretrainingManifest(
            settings={}, model=resolved.model, max_length=8, vocabulary="", text={}, store={}
        )
        start = folder.checkpoints.latest(set_damaged_aside=True) or (lambda: by_hand([]))
        with device_errors_explained():
            objective = Line(devices, bad_steps, scores)
            stage.train(objective, resolved, devices, folder, manifest, start, timer)
        return folder.checkpoints.latest().state

    return train


@pytest.fixture
def before_step(monkeypatch):
    """Has a function see the `TrainStep` and the step's number before each step."""

    def install(function, call=TrainStep.__call__):
        def watched(self, batch, learning_rate, step):
            function(self, step)
            call(self, batch, learning_rate, step)

        monkeypatch.setattr(TrainStep, "__call__", watched)

    return install


def assert_trained_on(folder, steps):
    assert_same_weights(last_weights(folder.path), by_hand(steps), 1e-5)


def logged(folder, name, split="train"):
    return [record[name] for record in records(folder.path, split)]


def test_a_run_is_sgd_as_done_by_hand_and_logs_evaluates_and_saves_on_time(fit, folder):
    state = fit(num_train_steps=42)
    assert_trained_on(folder, range(42))
    assert logged(folder, "step") == [*range(5, 41, 5), 42]
    assert logged(folder, "step", "eval") == [0, 20, 40, 42]
    assert folder.checkpoints.steps() == sorted({state.best_step, 30, 40, 42})
    assert (state.tokens, logged(folder, "epoch")[-1]) == (42 * 8 * 8, 4.2)


def test_by_default_each_tenth_is_evaluated_and_saved_but_50_steps_apart(fit, folder):
    fit(num_train_steps=None, num_train_epochs=16, eval_steps=None, save_checkpoints_steps=None)
    assert logged(folder, "step", "eval") == [0, 64, 128, 160]
    assert folder.checkpoints.steps() == [64, 128, 160]


def test_a_short_pretraining_run_is_evaluated_ever_less_often(fit, folder):
    fit(num_train_steps=500, eval_steps=None, save_checkpoints_steps=None, log_steps=100)
    assert logged(folder, "step", "eval") == [0, 50, 100, 200, 400, 500]


def test_the_best_checkpoint_is_kept_beside_the_last_and_is_never_step_0_or_nan(fit, folder):
    state = fit(scores=iter([0.0, np.nan, 1.0, 2.0, 1.0, 3.0, 3.0, 3.0, 3.0]), eval_steps=5)
    assert (state.best_step, state.best_score, state.evaluations_without_best) == (10, 1.0, 6)
    assert folder.checkpoints.steps() == [10, 20, 30, 40]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_its_step_and_resuming_ends_in_the_same_weights(
    fit, folder, before_step, number
):
    handler = signal.getsignal(number)
    before_step(lambda _, step: step == 12 and signal.raise_signal(number))
    with pytest.raises(Stopped, match=f"Stopped by {number.name}, and saved step 13"):
        fit()
    assert signal.getsignal(number) == handler
    assert fit().tokens == 40 * 8 * 8
    assert_trained_on(folder, range(40))


def test_a_second_ctrl_c_stops_at_once(fit, folder, before_step):
    before_step(lambda _, step: step == 12 and [signal.raise_signal(signal.SIGINT) for _ in "12"])
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert folder.checkpoints.steps() == [10]


def test_one_bad_step_is_skipped(fit, folder, caplog):
    assert fit(bad_steps=[12]).skipped_steps == 1
    assert "1 step before step 15, since the gradients were not finite" in caplog.text
    assert_trained_on(folder, [step for step in range(40) if step != 12])


def test_a_run_of_bad_steps_stops_at_the_last_good_checkpoint(fit, folder):
    with pytest.raises(TrainingError, match="The last good checkpoint, of step 20, is kept"):
        fit(bad_steps=range(22, 200), num_train_steps=200, eval_steps=100)
    assert folder.checkpoints.steps() == [10, 20]
    assert_trained_on(folder, range(20))


@pytest.mark.parametrize(("bad_steps", "count"), [(range(22, 37), 15), (range(37, 40), 3)])
def test_bad_steps_in_a_row_are_noticed_within_a_log_interval_and_at_the_end(fit, bad_steps, count):
    with pytest.raises(TrainingError, match=f"^{count} gradients in a row"):
        fit(bad_steps=bad_steps, log_steps=20, save_checkpoints_steps=20)


def test_weights_that_are_not_finite_are_never_saved(fit, folder, before_step):
    before_step(
        lambda self, step: step == 19 and self.updaters[0].variables["slope"].assign([[np.inf]])
    )
    with pytest.raises(TrainingError, match="The weights are no longer finite"):
        fit()
    assert folder.checkpoints.steps() == [10]


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(fit, folder, monkeypatch):
    def fill_disk(arrays, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    fit()
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_disk)
    with pytest.raises(TrainingError, match=r"No space left on device\)\. The earlier ones are"):
        fit(num_train_steps=50)
    assert_trained_on(folder, range(40))
    assert not list(folder.path.glob("checkpoints/.*"))


def exhausted_above(size, message="OOM"):
    def check(step, _):
        if step.micro_batch_size > size:
            raise tf.errors.ResourceExhaustedError(None, None, message)

    return check


def test_a_step_that_runs_out_of_memory_is_halved_and_gives_the_same_weights(
    fit, folder, before_step, caplog
):
    before_step(exhausted_above(2))
    fit()
    assert "with micro-batches of 2 (--gradient_accumulation_steps=4)" in caplog.text
    assert_trained_on(folder, range(40))


def test_running_out_of_memory_with_one_sequence_names_the_flags(fit, before_step):
    before_step(exhausted_above(0))
    with pytest.raises(UserError, match="--gradient_accumulation_steps"):
        fit()


def test_a_full_disk_is_not_called_a_lack_of_memory(fit, before_step, caplog):
    before_step(exhausted_above(0, "events; No space left on device"))
    with pytest.raises(OSError, match="No space left on device"):
        fit()
    assert "memory" not in caplog.text


@pytest.mark.parametrize("replicas", [(1, 2), (2, 1)])
def test_a_run_resumes_with_its_momentum_on_another_number_of_devices(fit, folder, replicas):
    fit(replicas[0], num_train_steps=5)
    fit(replicas[1], num_train_steps=10)
    assert_trained_on(folder, range(10))


@pytest.fixture
def time(monkeypatch):
    """A clock that stands still, but for what a test spends."""
    time = SimpleNamespace(now=0.0)
    time.spend = lambda seconds: setattr(time, "now", time.now + seconds) or 1.0
    monkeypatch.setattr("bertpre.run.timer.time", SimpleNamespace(monotonic=lambda: time.now))
    return time


MINUTES = {"num_train_steps": None, "max_minutes": 5, "schedule": "linear", "log_steps": 1}
MINUTES |= {"eval_steps": None, "save_checkpoints_steps": None}


def test_minutes_count_everything_and_the_learning_rate_decays_in_what_is_left(
    fit, folder, before_step, time
):
    before_step(lambda _, step: time.spend(1 if time.now > 40 else 30))  # it compiles first
    state = fit(scores=map(time.spend, itertools.repeat(20)), waited=40, **MINUTES)
    # An evaluation takes a fifteenth of the budget, so there is time for one between the two ends.
    assert len(logged(folder, "step", "eval")) == 3
    assert 0.9 * 300 < time.now == state.elapsed < 300
    assert state.seconds == state.step == time.now - 40 - 30 - 3 * 20
    rates = logged(folder, "learning_rate")
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == 0.02 > 100 * rates[-1]
    assert set(logged(folder, "tokens_per_second")[2:]) == {8 * 8}


def test_a_resumed_run_counts_its_earlier_commands_but_not_the_time_between(
    fit, folder, before_step, time
):
    before_step(lambda _, step: time.spend(2) and step == 60 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped):
        fit(**MINUTES)
    first, resolved = time.now, line_settings(**MINUTES)
    assert not stage.is_finished(folder.checkpoint("last"), resolved, 10)
    time.spend(10_000)
    fit(waited=30, **MINUTES)
    assert 0.9 * 300 < time.now - 10_000 < 300
    assert folder.seconds_waited == time.now - 10_000 > first
    assert stage.is_finished(folder.checkpoint("last"), resolved, 10)
    longer = line_settings(**MINUTES | {"max_minutes": 6})
    assert not stage.is_finished(folder.checkpoint("last"), longer, 10)


def test_fixed_work_that_cannot_fit_is_said_first_and_training_still_gets_a_tenth(
    fit, before_step, time, caplog
):
    before_step(lambda *_: time.spend(1))
    assert fit(waited=400, **MINUTES).seconds == 30
    assert caplog.text.count("--max_minutes=5 is too short") == 1
    assert caplog.text.index("is too short") < caplog.text.index("Step 30")


def test_early_stopping_and_the_plateau_schedule_follow_the_heldout_loss(fit, folder, caplog):
    settings = {"num_train_steps": 500, "eval_steps": 5, "schedule": "plateau"}
    settings |= {"schedule_args": {"patience": 1}, "callbacks": "early_stopping(patience=4)"}
    state = fit(scores=itertools.chain([3.0, 2.0], itertools.repeat(1.0)), **settings)
    assert "Stopping early" in caplog.text
    assert (state.step, state.best_step, state.rate_reduction) == (30, 10, 0.5**4)
    assert logged(folder, "learning_rate") == [0.02, 0.02, 0.02, 0.01, 0.005, 0.0025]
    assert folder.checkpoint().state.step == 10

    def is_finished(**changes):
        return stage.is_finished(folder.checkpoint("last"), line_settings(**settings | changes), 10)

    assert is_finished()
    assert not is_finished(num_train_steps=600)
    assert not is_finished(callbacks="early_stopping(patience=9)")


class Watcher:
    def on_log(self, event):
        event.metrics["slope"] = event.model.get_weights()["slope"].item()
        event.metrics["folder"] = str(event.output_dir)
        event.stop = event.step >= 10


def test_a_callback_sees_the_weights_adds_to_the_log_and_ends_the_run(fit, folder):
    state = fit(callbacks=f"{__name__}:Watcher")
    assert (state.step, state.stopped_early, state.evaluation["step"]) == (11, True, 11)
    expected = [by_hand(range(steps))["slope"].item() for steps in (5, 10, 11)]
    assert logged(folder, "slope") == pytest.approx(expected, abs=1e-5)
    assert set(logged(folder, "folder")) == {str(folder)}


def test_a_warm_up_longer_than_the_run_is_warned_of(fit, caplog):
    fit(num_train_steps=2, num_warmup_steps=3)
    assert "--num_warmup_steps=3 is longer than the run" in caplog.text


def test_of_equal_choosing_scores_the_one_with_the_lower_loss_is_best(fit, monkeypatch):
    choices = iter([(9, 9), (1, 0.5), (1, 0.3), (2, 0.1), (1, 0.4)])
    keys = ("choosing_score", "choosing_loss")
    monkeypatch.setattr(
        "tests.train.line.Line.evaluate",
        lambda _: {"loss": 1.0} | dict(zip(keys, next(choices), strict=True)),
    )
    assert fit(num_train_steps=4, eval_steps=1).best_step == 2
