"""Keeps data that was given in memory as files of the run, which then resumes like any other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.config.config import Sections
from bertpre.corpus.memory import write_json_lines
from bertpre.errors import UserError
from bertpre.run.folder import Run

_FLAGS = {
    "texts": "input_file",
    "train": "train_file",
    "eval": "eval_file",
    "unlabeled": "unlabeled_file",
}


def settings_with_data(run: Run, config: Sections, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings, and the name of a file for each argument that holds data."""
    given = config.given()
    for name, data in arguments.items():
        if data is None:
            continue
        flag = _FLAGS[name]
        if isinstance(data, str | Path):
            raise UserError(f"`{name}` takes data in memory. For a file, set {flag} in the config.")
        named = given.get(flag) or ()
        # A config that was loaded from a run names that run's copy, which the data replaces.
        if any(
            Path(x).parent.name != run.in_memory.name
            for x in ([named] if type(named) is str else named)
        ):
            raise UserError(f"Both `{name}` and the config's {flag} are given. Leave one out.")
        if run.kind not in (None, type(config)):
            raise UserError(f"{run} holds another kind of run. Choose another output_dir.")
        with run.locked():
            given[flag] = str(_keep(run, name, data))
    return given


def _keep(run: Run, name: str, data: Any) -> Path:
    path = run.in_memory / f"{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    is_used = run.student.labels.exists() if name == "unlabeled" else run.manifest
    earlier = storage.sha256_of(path) if path.exists() and is_used else None
    with storage.new_file(path, follows_link=False) as file:
        write_json_lines(data, name, file)
        file.flush()
        if earlier and earlier != storage.sha256_of(Path(file.name)):
            raise UserError(
                f"`{name}` is not the data that {run} was trained on, which is kept in {path}. "
                f"Give the same rows in the same order, or leave `{name}` out to resume with "
                "those, or use a new output_dir."
            )
    return path
