"""Joins what the user asked for now with what the run folder already holds."""

import dataclasses
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from bertpre import storage
from bertpre.config import BUDGETS, FinetuneConfig
from bertpre.config.architecture import read_bert_config
from bertpre.config.config import Sections
from bertpre.corpus.files import absolute_patterns
from bertpre.errors import UserError
from bertpre.run_folder import RunFolder
from bertpre.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Sections)
_PATHS = ["vocab_file", "bert_config_file", "add_tokens", "train_file", "eval_file"]
_MODELS = ["init_checkpoint", "model"]


@dataclasses.dataclass(frozen=True)
class Plan(Generic[C]):
    run: RunFolder
    config: C
    explicit: frozenset[str]  # the settings that someone chose, now or earlier
    resumes: bool  # the run has checkpoints, so all its settings are known and most are fixed

    def with_config(self, config: C) -> "Plan[C]":
        return dataclasses.replace(self, config=config)

    def save(self) -> None:
        defaults, values = type(self.config)().as_dict(), self.config.as_dict()
        derived = [x for x in values if x not in self.explicit and values[x] != defaults[x]]
        storage.write_file(self.run.config, self.config.to_toml(derived))


def changed_from_defaults(config: Sections) -> dict[str, Any]:
    defaults = type(config)().as_dict()
    return {name: value for name, value in config.as_dict().items() if value != defaults[name]}


def _replaced_budgets(given: Mapping[str, Any]) -> set[str]:
    """A new budget is the whole budget."""
    return set(BUDGETS) if given.keys() & BUDGETS else set()


def over_config_file(kind: type[Sections], path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """The file's settings with the flags over them. Stale derived values would undo the flags."""
    in_file, known = kind.read_settings(path), kind.settings()
    stored = kind().replace(**in_file).as_dict()
    fixed = (name for name in flags if not known[name].free and name != "random_seed")
    if changed := next((name for name in fixed if flags[name] != stored[name]), None):
        chosen = kind.read_settings(path, with_derived=False)
        if again := sorted(in_file.keys() - chosen.keys() - flags.keys()):
            log.warning(
                "--%s differs from %s, so these are worked out again: %s. To keep one, take it "
                "out of `derived` there.", changed, path, ", ".join(again),
            )  # fmt: skip
        in_file = chosen
    return {k: v for k, v in in_file.items() if k not in _replaced_budgets(flags)} | flags


def make_plan(
    kind: type[C], run: RunFolder, asked: Mapping[str, Any], imports: bool = False
) -> Plan[C]:
    """Refuses what contradicts the checkpoints. `imports`: the run is about to train."""
    checked = kind().replace(**asked).as_dict()
    given = _with_absolute_paths({name: checked[name] for name in asked})
    if os.path.abspath(run.path) in map(given.get, _MODELS):
        raise UserError(f"--output_dir={run} is the model to start from. Choose a new folder.")
    recorded = Checkpoints(run.checkpoints).made_from().get("settings")
    if (recorded or (run.exists and run.config.exists())) and run.is_finetuning != (
        kind is FinetuneConfig
    ):
        raise UserError(f"{run} holds another kind of run. Choose another --output_dir.")
    chosen, stored = {}, dict(recorded or {})
    if run.exists and run.config.exists():
        chosen = changed_from_defaults(kind().replace(**kind.read_settings(run.config, False)))
        stored |= kind.read_settings(run.config) if recorded else chosen
    replaced = _replaced_budgets(given)
    if given.get("schedule", stored.get("schedule")) != stored.get("schedule"):
        replaced.add("schedule_args")
    stored, chosen = ({k: v for k, v in x.items() if k not in replaced} for x in (stored, chosen))
    if recorded and given.get("bert_config_file"):
        given = read_bert_config(Path(given["bert_config_file"])) | given
    if recorded and given.get("optimizer_args", {}).items() <= recorded["optimizer_args"].items():
        given.pop("optimizer_args", None)  # the rest of them were filled in

    config = kind().replace(**stored | given)
    if recorded:
        _refuse_contradictions(run, config, recorded)
    if imports:
        _refuse_stored_imports(run, config, given)
    if carried := [f"--{k}={_shown(v)}" for k, v in chosen.items() if k not in given]:
        log.info("From %s: %s", run.config, " ".join(carried))
    return Plan(run, config, frozenset(chosen | given), recorded is not None)


def _shown(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that config.toml repeats the run from any folder."""
    for name, value in given.items():
        if name in ("input_file", "eval_file") and isinstance(value, tuple):
            given[name] = absolute_patterns(value)
        elif value and (name in _PATHS or (name in _MODELS and Path(value).expanduser().exists())):
            given[name] = os.path.abspath(os.path.expanduser(value))
    return given


def refuse_change(run: RunFolder, change: str) -> UserError:
    return UserError(
        f"{run} has checkpoints, so its data stays as it is, but {change}. Undo that; or carry on "
        f"with the stored data by `bertpre train`; or use a new --output_dir, with "
        f"--init_checkpoint={run} to start from these weights."
    )


def _refuse_contradictions(run: RunFolder, config: Sections, recorded: Mapping[str, Any]) -> None:
    values = json.loads(json.dumps(config.as_dict()))
    for name, declared in config.settings().items():
        if not declared.free and name in recorded and values[name] != recorded[name]:
            raise UserError(
                f"--{name}={values[name]} contradicts {run}, which was trained with "
                f"--{name}={recorded[name]}. Leave the flag out to carry on, or use a new "
                f"--output_dir (with --init_checkpoint={run} to start from its weights)."
            )


def _refuse_stored_imports(run: RunFolder, config: Sections, given: Mapping[str, Any]) -> None:
    """A run folder may be someone else's, so code is imported only when asked for afresh."""
    values = config.as_dict()
    for flag, specs in [
        ("optimizer", [values["optimizer"] or ""]),
        ("callbacks", values["callbacks"]),
    ]:
        named = next((spec for spec in specs if ":" in spec.partition("(")[0]), None)
        if named and flag not in given:
            raise UserError(
                f"{run} uses the code {named}, and nothing named in a folder is imported unasked. "
                f"If you trust it, give --{flag} again."
            )
