"""Where things are in a run's folder, and the lock that keeps a second process out."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from bertpre.errors import UserError

LOCK_NAME = ".bertpre.lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.vocab = self.path / "vocab"
        self.data = self.path / "data"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.export = self.path / "export"
        self.report = self.path / "report.html"
        self.results = self.path / "results.json"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def exists(self) -> bool:
        """Whether bertpre has worked here."""
        if (self.path / LOCK_NAME).exists() or (self.vocab / "record.json").exists():
            return True
        return any(self.checkpoints.glob("step-*/state.json"))

    @property
    def is_finetuning(self) -> bool:
        return self.config.exists() and b"[finetuning]" in self.config.read_bytes().splitlines()

    def _check_nothing_is_in_the_way(self) -> None:
        ours = [self.config, self.vocab, self.data, self.checkpoints, self.metrics, self.export]
        if not self.exists and (found := [x.name for x in [*ours, self.results] if x.exists()]):
            raise UserError(
                f"--output_dir={self} is not a run, but holds {', '.join(found)}, which a run "
                "would replace. Choose another folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when the process ends, however it ends."""
        self._check_nothing_is_in_the_way()
        lock = filelock.FileLock(self.path / LOCK_NAME, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is working in {self}. Wait, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"--output_dir={self} cannot be written to: {error.strerror}."
            ) from None
        try:
            yield
        finally:
            lock.release()
