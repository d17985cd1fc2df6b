"""What --report_to names: TensorBoard, Weights & Biases and MLflow. None can stop training."""

import contextlib
import importlib.util
import logging
import math
import os
import queue
import re
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

from bertpre import storage
from bertpre.config.urls import without_urls
from bertpre.errors import UserError, suggest
from bertpre.run import Run
from bertpre.run.metrics import read_records
from bertpre.run.timer import Timer

log = logging.getLogger(__name__)

_PROJECT = "bertpre"
_RECORD_VERSION = 1
_LEAST_SECONDS_TO_WAIT, _MOST_SECONDS_TO_WAIT = 3.0, 30.0
Numbers = dict[str, float]
# The trackers that a command has given up on, so that its later stages do not warn again.
_failed = weakref.WeakKeyDictionary[Run, set[str]]()


class _TensorBoard:
    def __init__(self, run: Run, settings: Mapping[str, Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writers = {x: EventFileWriter(str(run.tensorboard / x)) for x in ("train", "eval")}
        restart = SessionLog(status=SessionLog.START)  # TensorBoard then forgets the later steps
        for split in self._writers:
            self._add_event(split, step + bool(step), session_log=restart)

    def _add_event(self, split: str, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writers[split].add_event(Event(wall_time=time.time(), step=step, **content))
        self._writers[split].flush()

    def log(self, split: str, step: int, numbers: Numbers) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._add_event(split, step, summary={"value": values})

    def close(self, is_finished: bool) -> None:
        for writer in self._writers.values():
            writer.close()


class _Service:
    """A tracker that knows a run by an id, which the run's folder keeps."""

    name: str
    keeps_history = True  # of a tracked run that it continues

    def __init__(self, run: Run, settings: Mapping[str, Any], step: int) -> None:
        root, is_student = run.root, run.root is not run
        path, known = root.path / f"{self.name}.json", None
        if (step or is_student) and path.exists():  # a run without checkpoints begins anew
            known = storage.read_record(path, _RECORD_VERSION, "Delete it.")["id"]
        # A callback's arguments may hold a key.
        shown = {k: v for k, v in settings.items() if v not in (None, (), {}) and not is_student}
        if "callbacks" in shown:
            shown["callbacks"] = [spec.partition("(")[0] for spec in shown["callbacks"]]
        if (opened := self.open(root, known, shown)) != known:
            storage.write_record(path, _RECORD_VERSION, {"id": opened})
        if opened != known or not self.keeps_history:  # so it lacks the earlier records
            for stage, prefix in [(root, ""), (root.student, "student/")]:
                self._prefix = prefix
                for record in read_records(stage.metrics):
                    if stage.path != run.path or (step and record["step"] <= step):
                        self.log(record["split"], record["step"], _numbers(record))
        self._prefix = "student/" * is_student

    def open(self, run: Run, known: str | None, settings: Mapping[str, Any]) -> str:
        """Continues the `known` tracked run, or begins one. Returns its id."""
        raise NotImplementedError

    def log(self, split: str, step: int, numbers: Numbers) -> None:
        raise NotImplementedError


class _Wandb(_Service):
    name = "wandb"

    def open(self, run: Run, known: str | None, settings: Mapping[str, Any]) -> str:
        import wandb

        is_online = wandb.setup().settings.mode in ("online", "shared")
        if is_online and not (wandb.run or wandb.login(prompt=False, verify=False)):
            raise UserError("run `wandb login`, or set WANDB_MODE=offline")
        # It would send the command line, which may hold credentials, and the console's text.
        private = wandb.Settings(
            x_disable_meta=True, console="off", save_code=False, disable_git=True, quiet=True,
            init_timeout=_MOST_SECONDS_TO_WAIT, finish_timeout=_MOST_SECONDS_TO_WAIT,
        )  # fmt: skip
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.path.resolve().name),
            dir=os.environ.get("WANDB_DIR", run.path),
            id=known,
            resume="allow" if is_online else None,
            reinit="create_new",  # beside any run of the calling program
            settings=private,
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # Its own step cannot go back, as ours does after a kill, and for a student.
        for part in ("train", "eval", "student/train", "student/eval"):
            self._run.define_metric(f"{part}/*", step_metric=re.sub(r"\w+$", "step", part))
        self.keeps_history = is_online  # syncing an offline part replaces the earlier ones
        return str(self._run.id)

    def log(self, split: str, step: int, numbers: Numbers) -> None:
        named = {f"{self._prefix}{split}/{name}": value for name, value in numbers.items()}
        self._run.log(named | {f"{self._prefix}step": step})

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class _Mlflow(_Service):
    name = "mlflow"

    def open(self, run: Run, known: str | None, settings: Mapping[str, Any]) -> str:
        import mlflow
        from mlflow.entities import Param

        # The client, unlike `start_run`, leaves the calling program's own run alone.
        self._client = client = mlflow.MlflowClient()
        try:
            tracked = client.get_run(known) if known else None
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            tracked = None
        if not tracked or tracked.info.lifecycle_stage != "active":
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            tracked = client.create_run(experiment, run_name=run.path.resolve().name)
        self._id, before = str(tracked.info.run_id), tracked.data.params
        client.update_run(self._id, "RUNNING")
        texts = {
            k: ",".join(map(str, v)) if type(v) in (tuple, list) else str(v)
            for k, v in settings.items()
        }
        client.log_batch(self._id, params=[Param(*x) for x in texts.items() if x[0] not in before])
        for name in texts.keys() & before.keys():  # a parameter cannot change, but a tag can
            if texts[name] != tracked.data.tags.get(name, before[name]):
                client.set_tag(self._id, name, texts[name])
        return self._id

    def log(self, split: str, step: int, numbers: Numbers) -> None:
        from mlflow.entities import Metric

        now, prefix = int(1000 * time.time()), f"{self._prefix}{split}/"
        metrics = [Metric(prefix + name, value, now, step) for name, value in numbers.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


_TRACKERS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "mlflow": _Mlflow}


def tracker_names(report_to: Iterable[str]) -> list[str]:
    """Refuses a mistyped name, and a tracker that is not installed."""
    typed = (x.strip().lower() for whole in report_to for x in whole.split(","))
    names = [name for name in dict.fromkeys(typed) if name not in ("", "none")]
    for name in names:
        if name not in _TRACKERS:
            raise UserError(f"--report_to={name} is unknown. {suggest(name, [*_TRACKERS, 'none'])}")
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # a folder of logs named `wandb` is found too
            packages = "mlflow-skinny sqlalchemy alembic" if name == "mlflow" else name
            raise UserError(f"--report_to={name} is not installed: pip install {packages}")
    return names


def _numbers(record: Mapping[str, Any]) -> Numbers:
    """Nothing else leaves the run: its tables and samples hold the user's labels and text."""
    sources = enumerate(record.get("by_source", ()))
    flat = {f"by_source/{index}/{k}": v for index, source in sources for k, v in source.items()}
    return {
        name: float(value)
        for name, value in {**record, **flat}.items()
        if isinstance(value, int | float)
        and math.isfinite(value)
        and name not in ("step", "format_version")
    }


class Trackers:
    """Each works in a thread of its own, so that no step waits for a slow server."""

    def __init__(
        self, names: Iterable[str], run: Run, settings: Mapping[str, Any], step: int, timer: Timer
    ) -> None:
        """`step` is where the run resumes, or 0."""
        self._run, self._timer, self._failed = run, timer, _failed.setdefault(run.root, set())
        self._queues = {x: queue.SimpleQueue[Any]() for x in names if x not in self._failed}
        self._threads = {
            name: threading.Thread(target=self._work, args=(name, settings, step), daemon=True)
            for name in self._queues
        }
        for name, thread in self._threads.items():
            with contextlib.suppress(Exception):  # the thread will say so
                importlib.import_module(name)  # two threads that import can trip each other
            thread.start()

    def _work(self, name: str, settings: Mapping[str, Any], step: int) -> None:
        tracker = None
        try:
            tracker = _TRACKERS[name](self._run, settings, step)
            while not isinstance(message := self._queues[name].get(), bool):
                tracker.log(*message)
            tracker.close(message)
        except Exception as error:
            words = without_urls(str(error)).strip().partition("\n")[0].rstrip(".")
            self._give_up(name, f"failed ({words or type(error).__name__})")
            with contextlib.suppress(Exception):
                tracker and tracker.close(False)

    def _give_up(self, name: str, what: str) -> None:
        if name not in self._failed:
            self._failed.add(name)
            log.warning(
                "--report_to=%s %s, so the run goes on without it. %s has every record.",
                name, what, self._run.metrics,
            )  # fmt: skip

    def log(self, record: Mapping[str, Any]) -> None:
        self._send((record["split"], record["step"], _numbers(record)))

    def _send(self, message: Any) -> None:
        for name, thread in self._threads.items():
            if thread.is_alive():
                self._queues[name].put(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._send(kind is None)
        left = self._timer.budget - self._timer.elapsed - self._timer.costs.finishing
        deadline = time.monotonic() + min(_MOST_SECONDS_TO_WAIT, max(_LEAST_SECONDS_TO_WAIT, left))
        for name, thread in self._threads.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._give_up(name, "does not answer")


def report_results(
    run: Run, settings: Mapping[str, Any], results: Mapping[str, Any], timer: Timer
) -> None:
    """A fine-tuning run's final scores, and its rivals'. TensorBoard has curves alone."""
    names = [x for x in tracker_names(settings["report_to"]) if x != "tensorboard"]
    step = run.checkpoints.steps()[-1]
    with Trackers(names, run, settings, step, timer) as trackers:
        for split in ("results", "baseline", "frozen"):
            if scores := results if split == "results" else results.get(split):
                trackers.log({**scores, "split": split, "step": results["step"]})
