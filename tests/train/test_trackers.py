"""The real clients: wandb offline, and MLflow on a local store."""

import json
import math
import sys
import threading

import pytest

from bertpre.run import Run, trackers
from bertpre.run.timer import Timer
from tests.helpers import ROOT, records, refusal, succeeds
from tests.train.test_trainer import fit, folder  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("trackers")
    names = {f"WANDB_{x}_DIR": str(home) for x in ("CONFIG", "CACHE", "DATA")}
    names |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    names |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    names |= {"MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in names.items():
            patch.setenv(name, value)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


def in_mlflow(run):
    """The tracked run, and a function from a metric's name to its steps and values."""
    import mlflow

    client, key = mlflow.MlflowClient(), json.loads((run / "mlflow.json").read_text())["id"]
    history = client.get_metric_history
    return client.get_run(key), lambda name: sorted((x.step, x.value) for x in history(key, name))


def in_wandb(run):
    """The settings and the rows that `wandb sync` would send, of the newest part."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = (run / "wandb" / "latest-run").glob("*.wandb")
    content, at, settings, rows, joined = path.read_bytes(), 7, {}, [], b""
    while at < len(content):  # LevelDB's log: a checksum, a length and a kind, in blocks of 32 KiB
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        joined, at = joined + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            record, joined = Record.FromString(joined), b""
            settings |= {x.key: json.loads(x.value_json) for x in record.config.update}
            items = record.history.item
            rows.append({x.key or x.nested_key[0]: json.loads(x.value_json) for x in items})
    return settings, rows


def curve(run, split, name):
    return [(x["step"], x[name]) for x in records(run, split)]


def test_a_resumed_run_continues_its_tracked_runs(fit, folder, caplog):  # noqa: F811
    run, ids = folder.path, []
    fit(num_train_steps=10, report_to="none")
    assert not folder.tensorboard.exists()
    for steps in (20, 30):
        fit(num_train_steps=steps, report_to="wandb,mlflow")
        ids.append([(run / f"{x}.json").read_text() for x in ("wandb", "mlflow")])
    assert ids[0] == ids[1] and "--report_to" not in caplog.text
    (tracked, history), (settings, rows) = in_mlflow(run), in_wandb(run)
    assert [step for step, _ in history("train/loss")] == list(range(5, 31, 5))
    for split in ("train", "eval"):
        sent = [(x["step"], x[name]) for x in rows if (name := f"{split}/loss") in x]
        assert sent == history(name) == curve(run, split, "loss")
    assert (settings["optimizer"], settings["num_train_steps"]) == ("sgd", 30)
    assert [x["num_train_steps"] for x in (tracked.data.params, tracked.data.tags)] == ["20", "30"]
    assert tracked.info.status == "FINISHED"


def test_fine_tuning_sends_both_stages_and_its_results_but_no_text_or_credential(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["bertpre", "--train_file=https://me:passw0rd@host/a.csv"])
    run, table = tmp_path / "run", ROOT / "examples" / "topics.csv"
    flags = {"model": trained, "train_file": table, "num_train_steps": 2, "output_dir": run}
    succeeds("finetune", "--self_training", report_to="mlflow,wandb", **flags)
    results = json.loads((run / "results.json").read_text())
    (tracked, history), (settings, rows) = in_mlflow(run), in_wandb(run)
    sent = {name: value for row in rows for name, value in row.items()}
    for found in (sent, tracked.data.metrics):
        assert found["results/accuracy"] == results["accuracy"]
        assert found["baseline/accuracy"] == results["baseline"]["accuracy"]
        assert found["eval/loss"] == records(run, "eval")[-1]["loss"]
    assert history("student/eval/loss") == curve(run / "student", "eval", "loss")
    assert sent["student/eval/loss"] == history("student/eval/loss")[-1][1]
    assert settings["task"] == tracked.data.params["task"] == "classification"
    files = [x for x in (run / "wandb").rglob("*") if x.is_file()]
    everything = b"".join([repr(tracked).encode(), *(x.read_bytes() for x in files)])
    private = ["passw0rd", *(line[5:25] for line in table.read_text().splitlines()[1:])]
    assert [x for x in private if x.encode() in everything] == []


def test_mlflow_is_sent_a_mixtures_weights_and_losses(tmp_path):
    settings, sources = {"input_weights": (0.7, 0.3)}, [{"mlm_loss": 4.0}, {"mlm_loss": 5.0}]
    with trackers.Trackers(["mlflow"], Run(tmp_path), settings, 0, Timer(math.inf)) as sent:
        sent.log({"split": "eval", "step": 3, "by_source": sources})
    tracked, history = in_mlflow(tmp_path)
    assert tracked.data.params == {"input_weights": "0.7,0.3"}
    assert history("eval/by_source/1/mlm_loss") == [(3, 5.0)]


def test_a_silent_tracker_is_waited_for_only_within_the_minutes(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(threading.Thread, "join", lambda _, seconds: waits.append(seconds))
    monkeypatch.setattr(trackers.Trackers, "_work", lambda *_: None)
    for minutes in (math.inf, 0.25, 0.01):
        with trackers.Trackers(["tensorboard"], Run(tmp_path), {}, 0, Timer(minutes)):
            pass
    assert 30 >= waits[0] > 15 >= waits[1] > 3 >= waits[2]


@pytest.mark.parametrize("fault", ["open", "log", "hangs"])
def test_a_tracker_that_fails_says_so_once_and_training_goes_on(fit, monkeypatch, caplog, fault):  # noqa: F811
    released = threading.Event()

    def broken(*_):
        if fault == "hangs":
            released.wait()
        raise ConnectionError("No route to https://me:passw0rd@host/api.")

    monkeypatch.setattr(trackers._Mlflow, fault.replace("hangs", "open"), broken)
    if fault == "hangs":
        monkeypatch.setattr(trackers, "_MOST_SECONDS_TO_WAIT", 0)
    assert [fit(report_to="mlflow", num_train_steps=x).step for x in (5, 10)] == [5, 10]
    released.set()
    assert caplog.text.count("so the run goes on without it") == 1
    assert "passw0rd" not in caplog.text


def test_a_mistyped_or_missing_tracker_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    flags = {"input_file": ROOT / "README.md", "output_dir": tmp_path / "run"}
    assert "Did you mean mlflow?" in refusal("pretrain", report_to="tensorboard,mflow", **flags)
    assert "pip install wandb" in refusal("pretrain", report_to="wandb", **flags)
    assert not (tmp_path / "run").exists()
