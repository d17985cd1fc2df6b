"""Plans a fine-tuning run."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from bertpre.config import FinetuneConfig
from bertpre.config.resolve import untrained_length_warning
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.plan.settings import check_run_urls, over_stored
from bertpre.pretrained import PretrainedModel, open_model
from bertpre.read.files import find_files
from bertpre.run import Run
from bertpre.run.timer import now

log = logging.getLogger(__name__)


def plan_finetuning(
    run: Run, given: Mapping[str, Any], started: float | None = None
) -> Plan[FinetuneConfig]:
    started = started or now()
    asked, resumes = over_stored(FinetuneConfig, run, given, trains=True)
    if not asked.finetuning.model or not asked.finetuning.train_file:
        raise UserError("Name the model with --model, and the labelled table with --train_file.")
    _refuse_late_teaching(run, {k: v for k, v in asked.given().items() if given.get(k)})
    check_run_urls(run, asked.as_dict())
    if given.get("unlabeled_file") and not resumes:
        find_files(asked.finetuning.unlabeled_file, "unlabeled_file")
    if newest := run.checkpoints.newest_record():
        return Plan(run, asked, PretrainedModel.from_checkpoint(run, newest), started)
    start = open_model(asked.finetuning.model).read_now()
    asked = asked.replace(model=start.pinned_name or asked.finetuning.model)
    plan = Plan(run, asked, start, started)
    if warning := untrained_length_warning(asked.finetuning.max_seq_length, start):
        log.warning("%s", warning)
    return plan


def _refuse_late_teaching(run: Run, given: Mapping[str, Any]) -> None:
    """Once a run has labelled its texts, or has settled on one stage, it would read neither."""
    if not (manifest := run.manifest):
        return
    has_one_stage = manifest.settings["self_training"] is False
    outcome = None if has_one_stage else run.outcome
    has_decided = outcome and (not outcome.self_trains or run.student.labels.exists())
    if not (has_one_stage or has_decided):
        return
    for flag in ("teacher", "unlabeled_file"):
        named = json.loads(json.dumps(given.get(flag)))
        if named and named != manifest.settings.get(flag):
            raise UserError(
                f"{run} is past the point where it would read --{flag}. Leave it out to resume, "
                "or use a new --output_dir."
            )
