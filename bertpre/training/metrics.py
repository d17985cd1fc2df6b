"""metrics.jsonl and its TensorBoard twin."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from bertpre import storage
from bertpre.training.records import FORMAT_VERSION


class MetricsLog:
    def __init__(self, path: Path, tensorboard: Path, step: int, size: int) -> None:
        """Drops what was logged after the checkpoint of `step`, when the file had `size` bytes."""
        self._path = path
        self._file = path.open("ab", buffering=0)
        self.size = self._file.truncate(min(size, path.stat().st_size))
        self._writers = {x: EventFileWriter(str(tensorboard / x)) for x in ("train", "eval")}
        restart = SessionLog(status=SessionLog.START)  # TensorBoard then forgets the later steps
        for writer in self._writers.values():
            writer.add_event(
                Event(wall_time=time.time(), step=step + bool(size), session_log=restart)
            )

    def write(self, record: Mapping[str, Any]) -> None:
        """JSON has no NaN, so a figure that is not finite is null."""
        record = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
        line = (
            json.dumps({**record, "format_version": FORMAT_VERSION}, default=float) + "\n"
        ).encode()
        self._file.write(line)
        self.size += len(line)
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in record.items()
            if isinstance(value, int | float) and name != "step"
        ]
        event = Event(wall_time=time.time(), step=record["step"], summary=Summary(value=values))
        self._writers[record["split"]].add_event(event)

    def sync(self) -> None:
        storage.sync(self._path)
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        self._file.close()
        for writer in self._writers.values():
            writer.close()
