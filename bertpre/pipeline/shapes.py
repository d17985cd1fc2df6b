"""Plans a pretraining run: its shapes are settled, and checked, before any long work."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from bertpre.config import Config
from bertpre.config.defaults import with_shapes
from bertpre.corpus.files import find_files
from bertpre.errors import UserError
from bertpre.export.reading import open_model
from bertpre.pipeline.settings import Plan, make_plan
from bertpre.run_folder import RunFolder
from bertpre.vocab.files import read_vocabulary_record
from bertpre.vocab.trainer import check_size

_MAY_DIFFER = {"hidden_dropout_prob", "attention_probs_dropout_prob", "max_position_embeddings"}
_FROM_THE_MODEL = [
    "preset",
    "bert_config_file",
    "vocab_file",
    "vocab_size",
    "vocab_type",
    "do_lower_case",
]


def plan_pretraining(
    run: RunFolder, asked: Mapping[str, Any], reads_text: bool = True, trains: bool = True
) -> Plan[Config]:
    plan = make_plan(Config, run, asked, imports=trains)
    config = plan.config
    if reads_text:
        for flag in ("input_file", "eval_file"):
            if named := getattr(config.corpus, flag):
                find_files(named, flag)
    if plan.resumes:
        return plan
    if config.model.init_checkpoint:
        config = _with_shape_of_start(config)
    elif config.vocab.add_tokens:
        raise UserError("--add_tokens extends a trained model: name one with --init_checkpoint.")
    elif not reads_text and run.vocab.exists():  # whatever the preset, the vocabulary is made
        learned = read_vocabulary_record(run.vocab)["made_from"]["settings"]
        config = config.fill({"vocab_size": learned.get("vocab_size")})
    config = with_shapes(config)
    if not (config.vocab.vocab_file or config.model.init_checkpoint):
        check_size(config.vocab.vocab_size or 0)
    return plan.with_config(config)


def plan_examples(
    run: RunFolder, asked: Mapping[str, Any], share: float | None = None
) -> Plan[Config]:
    """For looking at a run's examples, which may be cut and masked otherwise than it trains."""
    if not run.exists or not run.config.exists() or run.is_finetuning:
        raise UserError(f"{run} is not a pretraining run. Make one with `bertpre prepare`.")
    config = Config().replace(**Config.read_settings(run.config) | {"bert_config_file": None})
    if "max_seq_length" in asked:
        config = config.replace(max_position_embeddings=None)
    if share:  # in place of the run's, and with room for it as Google's flags expect
        share = asked.get("masked_lm_prob", share)
        length = asked.get("max_seq_length") or with_shapes(config).examples.max_seq_length or 0
        config = config.replace(
            masked_lm_prob=share, max_predictions_per_seq=math.ceil(share * length)
        )
    return Plan(run, with_shapes(config.replace(**asked)), frozenset(), resumes=False)


def _with_shape_of_start(config: Config) -> Config:
    start = open_model(config.model.init_checkpoint or "")
    shape, values, defaults = dataclasses.asdict(start.shape), config.as_dict(), Config().as_dict()
    for name in [*_FROM_THE_MODEL, *shape.keys() - _MAY_DIFFER]:
        if values[name] not in (defaults[name], shape.get(name)):
            raise UserError(
                f"--{name}={values[name]} cannot be used with --init_checkpoint: the shape and the "
                f"tokenizer are those of {start.name}. Leave it out."
            )
    length = config.examples.max_seq_length or min(128, start.max_length)
    positions = max(length, start.shape.max_position_embeddings)
    fixed = {name: value for name, value in shape.items() if name not in _MAY_DIFFER}
    return config.fill(fixed | {"max_seq_length": length, "max_position_embeddings": positions})
