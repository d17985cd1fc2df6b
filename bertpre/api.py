"""The functions of the Python API. Progress goes to the `bertpre` logger, at INFO."""

import os

from bertpre.config import Config, FinetuneConfig
from bertpre.inference import Model
from bertpre.pipeline import finetuning, pretraining
from bertpre.pipeline.plan import plan_finetuning, plan_pretraining
from bertpre.pretrained.reading import open_model
from bertpre.run.folder import Result, Run


def pretrain(config: Config, output_dir: str | os.PathLike[str]) -> Result:
    """Does what `bertpre pretrain` does, with a flag for each setting that was given."""
    return pretraining.pretrain(plan_pretraining(Run(output_dir), config.given()))


def fine_tune(config: FinetuneConfig, output_dir: str | os.PathLike[str]) -> Result:
    """Does what `bertpre finetune` does."""
    return finetuning.finetune(plan_finetuning(Run(output_dir), config.given()))


def load(name: str | os.PathLike[str]) -> Model:
    """Opens a run folder, an exported folder, or a BERT on the Hugging Face Hub."""
    return Model(open_model(name).read_now())
