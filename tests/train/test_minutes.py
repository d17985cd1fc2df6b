"""Planning within --max_minutes. The loop's part is in test_trainer.py."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from bertpre.config import Config, OptimizerConfig
from bertpre.config.costs import Costs
from bertpre.config.hardware import Hardware
from bertpre.config.recipes import choose_sizes
from bertpre.config.resolve import DataSize, Facts, resolve_pretraining
from bertpre.finetuning import self_training
from bertpre.run.timer import Timer
from bertpre.train.clock import Clock
from bertpre.train.plugins import Schedule
from tests.helpers import SAMPLE, succeeds


@pytest.fixture
def time(monkeypatch):
    time = SimpleNamespace(now=0.0, monotonic=lambda: time.now)
    monkeypatch.setattr("bertpre.run.timer.time", time)
    return time


def planned(gone=0, **settings):
    facts = Facts(hardware=Hardware(seconds_gone=gone))
    return resolve_pretraining(Config(**settings), DataSize(8192, 10**9), facts).config


def test_the_size_and_the_recipe_are_those_of_the_time_that_is_left():
    values = Config(max_minutes=60).as_dict()
    fresh, late = (choose_sizes(values, 10**9, Hardware(seconds_gone=x)) for x in (0, 3300))
    assert fresh["num_hidden_layers"] > late["num_hidden_layers"]
    fresh, late = (planned(x, preset="tiny", max_minutes=10).optimization for x in (0, 300))
    assert late.num_warmup_steps == pytest.approx(fresh.num_warmup_steps / 2, rel=0.1)
    assert planned(300, num_train_steps=900) == planned(0, num_train_steps=900)


def test_a_large_model_evaluates_fewer_sequences_only_if_the_minutes_are_few():
    def evaluated(**settings):
        return planned(**settings).training.max_eval_sequences

    assert evaluated(preset="base", max_minutes=5) <= 32
    assert evaluated(preset="base", max_minutes=600) == evaluated(preset="base") == 1024
    assert evaluated(preset="tiny", max_minutes=3) == 1024


def test_a_planned_warm_up_ends_in_time_on_a_machine_that_is_far_slower():
    config = OptimizerConfig(learning_rate=1.0, schedule="linear", num_warmup_steps=200)
    rates = [Schedule(config, True).learning_rate(step, step / 100) for step in range(100)]
    assert (max(rates), np.argmax(rates)) == (1.0, 19)
    assert rates[-1] < 0.02
    assert Schedule(config).learning_rate(99, 0.99) == 0.5  # one that was given stays


def test_every_worker_takes_the_chiefs_time_and_keeps_some_for_compiling(time):
    said = []

    def clock(is_chief, started):
        def add_up(values):
            said.append(values)
            return np.sum(said, axis=0).tolist()

        timer = Timer(10, started)
        timer.costs = Costs(compiling=50)
        return Clock(SimpleNamespace(workers=2, is_chief=is_chief, add_up=add_up), timer, 1.0)

    chief, other = clock(True, -100), clock(False, -400)
    for one in (chief, other):
        one.tick(4, 0.0, wants_to_stop=False, has_compiled=True, shapes_ahead=1)
    # Its first step has compiled for 100 s, and the next will too.
    assert 380 < other.left == chief.left < 400


def test_a_slow_teacher_labels_only_what_there_is_time_for(time):
    def teacher(texts):
        time.now += len(texts[0]) / 10
        return np.zeros((len(texts[0]), 2))

    texts = [["a"] * 10_000]
    assert 590 <= len(self_training._labelled(teacher, texts, 2, deadline=60)) <= 600
    assert len(self_training._labelled(teacher, texts, 2, math.inf)) == 10_000


def test_a_dry_run_gives_the_time_of_any_budget_and_says_what_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.stage.slowdown", lambda: 1.0)

    def dry_run(**flags):
        done = succeeds("pretrain", "--dry_run", input_file=SAMPLE, output_dir=tmp_path, **flags)
        found = re.search(r"# time: about ([\d.]+) (\w)", done.out)
        return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2]], done.err

    (short, _), (long, _) = (dry_run(num_train_steps=x) for x in (20_000, 200_000))
    assert long == pytest.approx(10 * short, rel=0.15)
    seconds, notices = dry_run(preset="tiny", max_minutes=10)
    assert seconds == pytest.approx(600, rel=0.1)
    assert "too short" not in notices
    assert "--max_minutes=0.1 is too short" in dry_run(preset="base", max_minutes=0.1)[1]
