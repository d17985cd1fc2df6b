"""The functions of the Python API. Progress goes to the `bertpre` logger, at INFO."""

import os

from bertpre.config import Config, FinetuneConfig
from bertpre.export.reading import open_model
from bertpre.inference import Model
from bertpre.pipeline import finetuning, pretraining
from bertpre.pipeline.result import Result
from bertpre.pipeline.settings import changed_from_defaults, make_plan
from bertpre.pipeline.shapes import plan_pretraining
from bertpre.run_folder import RunFolder


def pretrain(config: Config, output_dir: str | os.PathLike[str]) -> Result:
    """Does what `bertpre pretrain` does. A setting at its default counts as a flag left out."""
    plan = plan_pretraining(RunFolder(output_dir), changed_from_defaults(config))
    return pretraining.pretrain(plan)


def fine_tune(config: FinetuneConfig, output_dir: str | os.PathLike[str]) -> Result:
    """Does what `bertpre finetune` does."""
    asked = changed_from_defaults(config)
    return finetuning.finetune(
        make_plan(FinetuneConfig, RunFolder(output_dir), asked, imports=True)
    )


def load(name: str | os.PathLike[str]) -> Model:
    """Opens a run folder, an exported folder, or a BERT on the Hugging Face Hub."""
    return Model(open_model(name))
