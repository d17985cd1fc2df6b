"""The functions of the Python API. Progress goes to the `bertpre` logger, at INFO."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.cli.process import set_up_notebook, start_tensorflow_in_notebook
from bertpre.config import Config, DeviceConfig, FinetuneConfig
from bertpre.config.schema import Settings
from bertpre.config.urls import check_is_path
from bertpre.errors import UserError
from bertpre.plan.finetuning import plan_finetuning
from bertpre.plan.pretraining import plan_pretraining
from bertpre.predict import Model
from bertpre.pretrained import open_model
from bertpre.read.records import write_json_lines
from bertpre.run import Result, Run
from bertpre.run.timer import now

_FLAGS = {
    "texts": "input_file",
    "train": "train_file",
    "eval": "eval_file",
    "unlabeled": "unlabeled_file",
}


class _DisplayedResult(Result):
    """As the last line of a notebook's cell, it shows the run's verdict and curves."""

    def _repr_html_(self) -> str | None:
        from bertpre.report import read_history, summary

        run = Run(self.output_dir)
        return summary(read_history(run), run.report) if run.kind else None


def pretrain(config: Config, output_dir: str | os.PathLike[str], *, texts: Any = None) -> Result:
    """Does what `bertpre pretrain` does, with a flag for each setting that was given.

    `texts` stands for `input_file`: an iterable of documents, or a frame with one in each row.
    """
    started = now()
    start_tensorflow_in_notebook()
    from bertpre.pretraining import run as pretraining
    from bertpre.train.devices import graphs_freed

    check_is_path("output_dir", output_dir)
    run = Run(output_dir)
    given = _settings_with_data(run, config, {"texts": texts})
    with graphs_freed():
        plan = plan_pretraining(run, given, started=started)
        return _DisplayedResult(**vars(pretraining.pretrain(plan)))


def fine_tune(
    config: FinetuneConfig,
    output_dir: str | os.PathLike[str],
    *,
    train: Any = None,
    eval: Any = None,
    unlabeled: Any = None,
) -> Result:
    """Does what `bertpre finetune` does.

    `train` and `eval` stand for `train_file` and `eval_file`: each is a frame, or an iterable of
    dicts, with the columns that the file would have. `unlabeled` is texts, for self-training.
    """
    started = now()
    start_tensorflow_in_notebook()
    from bertpre import finetuning
    from bertpre.train.devices import graphs_freed

    check_is_path("output_dir", output_dir)
    run = Run(output_dir)
    given = _settings_with_data(run, config, {"train": train, "eval": eval, "unlabeled": unlabeled})
    with graphs_freed():
        plan = plan_finetuning(run, given, started)
        return _DisplayedResult(**vars(finetuning.finetune(plan)))


def load(
    name: str | os.PathLike[str],
    *,
    device: str = "auto",
    precision: str = "auto",
    max_seq_length: int | None = None,
) -> Model:
    """Opens a run folder, an exported folder, or a model on the Hugging Face Hub.

    The keywords are the flags of `bertpre predict`.
    """
    set_up_notebook()
    devices = DeviceConfig(device, precision)
    length = FinetuneConfig(max_seq_length=max_seq_length).finetuning.max_seq_length  # checks it
    return Model(open_model(name).read_now(), start_tensorflow_in_notebook, devices, length)


def _settings_with_data(run: Run, config: Settings, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings, and the name of a file for each argument that holds data.

    The run keeps that data as a file of its own, so it resumes like any other.
    """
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
