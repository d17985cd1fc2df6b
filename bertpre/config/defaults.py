"""Works out the open settings that do not depend on the text: the shapes, and the objective."""

import dataclasses
import math
from pathlib import Path

from bertpre.config.architecture import Architecture, read_bert_config
from bertpre.config.config import Config
from bertpre.config.presets import PRESETS
from bertpre.errors import UserError


def with_shapes(config: Config) -> Config:
    """Fills in all that does not depend on the text, and refuses impossible sizes."""
    if config.model.bert_config_file:
        config = config.fill(read_bert_config(Path(config.model.bert_config_file)))
    preset = PRESETS[config.model.preset]
    positions = config.model.max_position_embeddings
    length = config.examples.max_seq_length or min(preset.max_seq_length, positions or 128)
    if positions and length > positions:
        raise UserError(
            f"--max_seq_length={length} is beyond the position table's {positions} rows. "
            "Shorten it, or raise --max_position_embeddings."
        )
    config = config.fill(
        preset._asdict() | {"max_seq_length": length, "max_position_embeddings": length}
    )
    constants = dataclasses.asdict(Architecture.of(config.as_dict()))
    config = config.fill({k: v for k, v in constants.items() if "dropout" not in k})
    return _with_objective(config, length)


def _with_objective(config: Config, length: int) -> Config:
    is_fast = config.model.recipe == "fast" and not config.model.init_checkpoint
    share = config.examples.masked_lm_prob or (0.3 if is_fast else 0.15)
    needed = max(1, math.ceil(share * (length - 2)))
    config = config.fill({"masked_lm_prob": share, "max_predictions_per_seq": needed})
    # A batch has some thirty times fewer pairs than masks, so NSP's gradient is mostly noise.
    return config.fill({"nsp_loss_weight": 0.15 if is_fast else 1.0})
