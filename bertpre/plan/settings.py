"""The given settings over those of a config file, or over those that a run has stored."""

import json
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertpre.config import BUDGETS, Config
from bertpre.config.resolve import C, Facts, read_bert_config, with_sizes
from bertpre.config.schema import Settings
from bertpre.config.urls import check_is_path, is_url
from bertpre.dataset.store import store_made_from
from bertpre.errors import UserError
from bertpre.read.files import TAKE_URLS, absolute_patterns, check_urls
from bertpre.run import Run
from bertpre.run.trackers import tracker_names

log = logging.getLogger(__name__)

_PATHS = ["vocab_file", "bert_config_file", "add_tokens", "train_file", "eval_file", "probe_file"]
_MODELS = ["init_checkpoint", "model"]


def over_config_file(kind: type[Settings], path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """The file's settings with the flags over them. Stale derived values would undo the flags."""
    in_file, known = kind.read_settings(path), kind.settings()
    stored = kind(**in_file).as_dict()
    fixed = (name for name in flags if not known[name].may_change and name != "random_seed")
    if changed := next((name for name in fixed if flags[name] != stored[name]), None):
        chosen = kind.read_settings(path, with_derived=False)
        if again := sorted(in_file.keys() - chosen.keys() - flags.keys()):
            log.warning(
                "--%s differs from %s, so these are worked out again: %s. To keep one, take it "
                "out of `derived` there.", changed, path, ", ".join(again),
            )  # fmt: skip
        in_file = chosen
    return {k: v for k, v in in_file.items() if k not in _replaced_budgets(flags)} | flags


def _replaced_budgets(given: Mapping[str, Any]) -> set[str]:
    """A new budget is the whole budget."""
    return set(BUDGETS) if given.keys() & BUDGETS else set()


def over_stored(kind: type[C], run: Run, given: Mapping[str, Any], trains: bool) -> tuple[C, bool]:
    """The run's stored settings with the given ones over them, and whether it has checkpoints."""
    given = _with_absolute_paths(kind(**given).given())
    if os.path.abspath(run.path) in map(given.get, _MODELS):
        raise UserError(f"--output_dir={run} is the model to start from. Choose a new folder.")
    manifest = run.manifest
    if run.kind not in (None, kind):
        raise UserError(f"{run} holds another kind of run. Choose another --output_dir.")
    # Without checkpoints, what was derived earlier is worked out again.
    chosen = {}
    recorded = manifest.settings if manifest else {}
    stored = dict(recorded)
    if run.exists and run.config.exists():
        chosen = kind(**kind.read_settings(run.config, with_derived=False)).non_defaults()
        stored |= kind.read_settings(run.config) if manifest else {}
    replaced = _replaced_budgets(given)
    is_trained_with = all(given[x] == recorded.get(x, given[x]) for x in given.keys() & BUDGETS)
    if is_trained_with and all(given.get(name) == chosen.get(name) for name in BUDGETS):
        replaced = set()  # the same command again keeps a limit on epochs that was derived
    if "schedule" in given and given["schedule"] != (stored | chosen).get("schedule"):
        replaced.add("schedule_args")
    stored, chosen = ({k: v for k, v in x.items() if k not in replaced} for x in (stored, chosen))
    chosen = _with_own_copies(run, chosen)
    if manifest:
        given = _for_resuming(run, given, manifest.settings)

    asked = kind().with_derived(stored).replace(**chosen | given)
    if manifest:
        _refuse_contradictions(run, asked, recorded)
    if trains:
        _refuse_stored_imports(run, asked, given)
        tracker_names(asked.training.report_to)
    if kept := [f"--{k}={shown(v)}" for k, v in chosen.items() if k not in given]:
        log.info("From %s: %s", run.config, " ".join(kept))
    return asked, manifest is not None


def _with_own_copies(run: Run, settings: dict[str, Any]) -> dict[str, Any]:
    """Data that was given in memory is kept in the run, and so moves with it."""

    def moved(name: str) -> str:
        own = run.in_memory / Path(name).name
        is_own = Path(name).parent.name == run.in_memory.name and own.exists()
        return os.path.abspath(own) if is_own else name

    lists = (x for x in ("input_file", "unlabeled_file") if x in settings)
    return settings | {flag: tuple(map(moved, settings[flag])) for flag in lists}


def _for_resuming(run: Run, given: dict[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings, in a form that can be held against those of the checkpoints."""
    given = dict(given)
    if given.get("bert_config_file"):
        given = read_bert_config(Path(given["bert_config_file"])) | given
    if given.get("optimizer_args", {}).items() <= recorded["optimizer_args"].items():
        given.pop("optimizer_args", None)  # the rest of them were filled in
    for flag in given.keys() & _MODELS:
        start = recorded[flag]
        if start and start != given[flag] and os.path.isabs(start) and not os.path.exists(start):
            log.warning(
                "%s began from %s, which has moved or gone. It resumes from its own checkpoint, "
                "and does not read --%s.", run, start, flag,
            )  # fmt: skip
            given[flag] = start
        elif start and _is_pinned(start, given[flag]):
            log.info("%s began from %s, and resumes from its own checkpoint.", run, start)
            given[flag] = start
    return given


def _is_pinned(stored: str, given: str) -> bool:
    """Whether a run stores this Hub model with its commit. A branch may have moved since."""
    name, _, revision = given.partition("@")
    commit = revision if re.fullmatch("[0-9a-f]{7,40}", revision) else ""
    return not os.path.isabs(name) and stored.startswith(f"{name}@{commit}")


def shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that config.toml repeats the run from any folder."""
    for name, value in given.items():
        may_be_folder = name in (*_MODELS, "teacher")  # or a name on the Hub
        if name in ("input_file", "eval_file", "unlabeled_file") and isinstance(value, tuple):
            given[name] = absolute_patterns(value)
        elif is_url(value):
            if name not in TAKE_URLS:
                check_is_path(name, value)
        elif value and (name in _PATHS or (may_be_folder and Path(value).expanduser().exists())):
            given[name] = os.path.abspath(os.path.expanduser(value))
    return given


def _refuse_contradictions(run: Run, asked: Settings, recorded: Mapping[str, Any]) -> None:
    values = json.loads(json.dumps(asked.as_dict()))
    start_flag = "init_checkpoint" if isinstance(asked, Config) else "model"
    for name, declared in asked.settings().items():
        if not declared.may_change and name in recorded and values[name] != recorded[name]:
            raise UserError(
                f"--{name}={values[name]} contradicts {run}, which was trained with "
                f"--{name}={recorded[name]}. Leave the flag out to resume, or use a new "
                f"--output_dir (with --{start_flag}={run} to start from its weights)."
            )


def _refuse_stored_imports(run: Run, config: Settings, given: Mapping[str, Any]) -> None:
    """A run folder may be someone else's, so code is imported only when asked for afresh."""
    values = config.as_dict()
    plugins = {"optimizer": [values["optimizer"] or ""], "callbacks": values["callbacks"]}
    for flag, specs in plugins.items():
        named = next((spec for spec in specs if ":" in spec.partition("(")[0]), None)
        if named and flag not in given:
            raise UserError(
                f"{run} uses the code {named}, and nothing named in a folder is imported unasked. "
                f"If you trust it, give --{flag} again."
            )


def check_run_urls(run: Run, settings: Mapping[str, Any]) -> bool:
    """False if a server is away, and the token store stands in for its text."""
    trained_with = manifest.settings if (manifest := run.manifest) else {}
    return check_urls(settings, trained_with, store_made_from(run.data))


def examples_config(
    run: Run, given: Mapping[str, Any], masked_lm_prob: float | None = None
) -> Config:
    """For looking at a run's examples, which may be cut and masked otherwise than it trains."""
    if run.kind is not Config:
        raise UserError(f"{run} is not a pretraining run. Make one with `bertpre prepare`.")
    asked = Config(**Config.read_settings(run.config) | {"bert_config_file": None})
    if "max_seq_length" in given:
        asked = asked.replace(max_position_embeddings=None, max_seq_length=given["max_seq_length"])
    if masked_lm_prob:  # in place of the run's, and with room for it as Google's flags expect
        probability = given.get("masked_lm_prob", masked_lm_prob)
        length = with_sizes(asked, Facts()).examples.max_seq_length
        most = math.ceil(probability * length)
        asked = asked.replace(masked_lm_prob=probability, max_predictions_per_seq=most)
    return with_sizes(asked.replace(**given), Facts())
