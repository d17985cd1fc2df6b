"""The functions of the Python API. Progress goes to the `bertpre` logger, at INFO."""

import os
from typing import Any

from bertpre.config import Config, FinetuneConfig
from bertpre.inference import Model
from bertpre.pipeline import finetuning, pretraining
from bertpre.pipeline.in_memory import settings_with_data
from bertpre.pipeline.plan import plan_finetuning, plan_pretraining
from bertpre.pretrained.reading import open_model
from bertpre.report.history import read_history
from bertpre.report.summary import summary
from bertpre.run.folder import Result, Run
from bertpre.training.graphs import graphs_freed


class _DisplayedResult(Result):
    """As the last line of a notebook's cell, it shows the run's verdict and curves."""

    def _repr_html_(self) -> str | None:
        run = Run(self.output_dir)
        return summary(read_history(run), run.report) if run.kind else None


def pretrain(config: Config, output_dir: str | os.PathLike[str], *, texts: Any = None) -> Result:
    """Does what `bertpre pretrain` does, with a flag for each setting that was given.

    `texts` stands for `input_file`: an iterable of documents, or a frame with one in each row.
    """
    run = Run(output_dir)
    given = settings_with_data(run, config, {"texts": texts})
    with graphs_freed():
        return _DisplayedResult(**vars(pretraining.pretrain(plan_pretraining(run, given))))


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
    run = Run(output_dir)
    given = settings_with_data(run, config, {"train": train, "eval": eval, "unlabeled": unlabeled})
    with graphs_freed():
        return _DisplayedResult(**vars(finetuning.finetune(plan_finetuning(run, given))))


def load(name: str | os.PathLike[str]) -> Model:
    """Opens a run folder, an exported folder, or a BERT on the Hugging Face Hub."""
    return Model(open_model(name).read_now())
