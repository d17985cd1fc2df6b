"""Joins what the user asks for now with what the run folder holds, before any long work."""

import dataclasses
import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from bertpre.config import BUDGETS, Config, FinetuneConfig
from bertpre.config.config import Sections, read_bert_config
from bertpre.config.hardware import BFLOAT16_HIDDEN_SIZE, Hardware
from bertpre.config.resolve import Data, Facts, replaces_vocabulary, resolve
from bertpre.config.resolved import Finetuning, Pretraining
from bertpre.corpus.files import absolute_patterns, check_output_dir, find_files
from bertpre.errors import UserError
from bertpre.pretrained.cutting import cut
from bertpre.pretrained.handle import PretrainedModel
from bertpre.pretrained.reading import open_model
from bertpre.run.folder import Run
from bertpre.tasks import claimed_task
from bertpre.vocab.files import read_vocabulary_record
from bertpre.vocab.trainer import check_size

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Sections)
R = TypeVar("R", Pretraining, Finetuning)
_PATHS = ["vocab_file", "bert_config_file", "add_tokens", "train_file", "eval_file"]
_MODELS = ["init_checkpoint", "model"]
_SHORT_TEXTS_IN_DISTILLATION = 0.5  # so that queries and single sentences come out right too


@dataclasses.dataclass
class Plan(Generic[R]):
    run: Run
    asked: Config | FinetuneConfig  # now or earlier
    resumes: bool  # the run has checkpoints, so most of its settings are fixed
    start: PretrainedModel | None = None

    def __post_init__(self) -> None:
        # For the stages before training. Its recipe is provisional, since no data is known yet.
        self.config: R = self.resolve(None, Hardware())

    def resolve(self, data: Data | None, hardware: Hardware) -> R:
        trained = manifest.model if (manifest := self.run.manifest) else None
        facts = Facts(self.start, self.resumes, data, hardware, trained=trained)
        return cast(R, resolve(self.asked, facts))

    @property
    def wants_bfloat16(self) -> bool:
        """On a CPU. A run that resumes keeps its precision."""
        if manifest := self.run.manifest:
            return manifest.precision == "bfloat16"
        return self.config.model.hidden_size >= BFLOAT16_HIDDEN_SIZE

    def save(self) -> None:
        self.config.save(self.run.config)


def plan_pretraining(
    run: Run, given: Mapping[str, Any], reads_text: bool = True, trains: bool = True
) -> Plan[Pretraining]:
    asked, resumes = _over_stored(Config, run, given, trains)
    for flag in ("input_file", "eval_file"):
        if reads_text and (named := getattr(asked.corpus, flag)):
            find_files(named, flag)
            check_output_dir(run.path, named, flag)
    if resumes:
        return Plan(run, asked, resumes)
    if asked.model.init_checkpoint:
        start = open_model(asked.model.init_checkpoint)
        asked = _for_start(asked, start)
        return Plan(run, asked, resumes, start.read_now() if trains else start)
    if asked.examples.objective == "distillation":
        raise UserError("--objective=distillation needs a model: name one with --init_checkpoint.")
    if asked.vocab.add_tokens:
        raise UserError("--add_tokens extends a trained model: name one with --init_checkpoint.")
    if not reads_text and run.vocab.exists():  # whatever the preset, the vocabulary is made
        learned = read_vocabulary_record(run.vocab)["made_from"]["settings"]
        size = asked.vocab.vocab_size or learned.get("vocab_size")
        asked = asked.with_derived({"vocab_size": size})
    plan = Plan[Pretraining](run, asked, resumes)
    if not plan.config.vocab.vocab_file:
        check_size(plan.config.vocab.vocab_size)
    return plan


def _for_start(asked: Config, start: PretrainedModel) -> Config:
    """With the objective and the casing that suit the starting model, unless they are given."""
    given, derived = asked.given(), dict[str, Any]()
    if has_new_vocabulary := replaces_vocabulary(asked.vocab.vocab_size, start):
        check_size(given.get("vocab_size", 0))
        derived["do_lower_case"] = start.tokenizer.encode("The") == start.tokenizer.encode("the")
    is_cut = (asked.model.num_hidden_layers or math.inf) < start.config.num_hidden_layers
    if is_cut or (has_new_vocabulary and start.sentence_options):
        derived["objective"] = "distillation"
    if (derived | given).get("objective") != "distillation":
        asked = _for_masked_lm(asked, start)
    elif is_cut or has_new_vocabulary or asked.vocab.add_tokens:
        derived["short_seq_prob"] = _SHORT_TEXTS_IN_DISTILLATION
        if start.sentence_options.get("pooling") == "other":
            log.warning(
                "%s has a pooling that bertpre lacks, so only its encoder is kept.", start.name
            )
    else:
        raise UserError(
            f"--objective=distillation has nothing to teach a copy of {start.name}. Give fewer "
            "--num_hidden_layers or another --vocab_size."
        )
    return asked.with_derived({k: v for k, v in derived.items() if k not in given})


def _for_masked_lm(asked: Config, start: PretrainedModel) -> Config:
    if not start.config.has_nsp_head:
        if asked.given().get("objective", "mlm") != "mlm":
            raise UserError(f"{start.name} has no NSP head. Leave out --objective, or use mlm.")
        log.info("%s has no NSP head, so it continues with masked LM alone.", start.name)
        asked = asked.with_derived({"objective": "mlm"})
    if start.sentence_options:
        log.warning(
            "%s is an embedding model, and masked LM damages its vectors. To adapt it to your "
            "text, use `bertpre finetune --task=embedding`.", start.name,
        )  # fmt: skip
    if start.objective != asked.examples.objective and "objective" not in asked.given():
        log.warning(
            "%s was trained with --objective=%s, and this run has the default, %s.",
            start.name, start.objective, asked.examples.objective,
        )  # fmt: skip
    return asked


def plan_finetuning(run: Run, given: Mapping[str, Any]) -> Plan[Finetuning]:
    asked, resumes = _over_stored(FinetuneConfig, run, given, trains=True)
    if not asked.finetuning.model or not asked.finetuning.train_file:
        raise UserError("Name the model with --model, and the labelled table with --train_file.")
    _refuse_late_teaching(run, {k: v for k, v in asked.given().items() if given.get(k)})
    if given.get("unlabeled_file") and not resumes:
        find_files(asked.finetuning.unlabeled_file, "unlabeled_file")
    if newest := run.checkpoints.newest_record():
        return Plan(run, asked, resumes, PretrainedModel.from_checkpoint(run, newest))
    start = open_model(asked.finetuning.model).read_now()
    if count := asked.finetuning.num_hidden_layers:
        # A new head learns to read the first layers, but an embedding has no head.
        settings, path = asked.finetuning, Path(asked.finetuning.train_file)
        task = settings.task or claimed_task(path, asked.reading, settings.label_column or "")
        start = cut(start, count, spreads=task == "embedding")
    return Plan(run, asked, resumes, start)


def plan_examples(
    run: Run, given: Mapping[str, Any], masked_lm_prob: float | None = None
) -> Plan[Pretraining]:
    """For looking at a run's examples, which may be cut and masked otherwise than it trains."""
    if run.kind is not Config:
        raise UserError(f"{run} is not a pretraining run. Make one with `bertpre prepare`.")
    asked = Config().replace(**Config.read_settings(run.config))
    if "max_seq_length" in given:
        asked = asked.replace(max_position_embeddings=None, max_seq_length=given["max_seq_length"])
    if masked_lm_prob:  # in place of the run's, and with room for it as Google's flags expect
        probability = given.get("masked_lm_prob", masked_lm_prob)
        length = resolve(asked, Facts(resumes=True)).examples.max_seq_length
        most = math.ceil(probability * length)
        asked = asked.replace(masked_lm_prob=probability, max_predictions_per_seq=most)
    return Plan(run, asked.replace(**given), resumes=True)


def _replaced_budgets(given: Mapping[str, Any]) -> set[str]:
    """A new budget is the whole budget."""
    return set(BUDGETS) if given.keys() & BUDGETS else set()


def over_config_file(kind: type[Sections], path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """The file's settings with the flags over them. Stale derived values would undo the flags."""
    in_file, known = kind.read_to_repeat(path), kind.settings()
    stored = kind().replace(**in_file).as_dict()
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


def _over_stored(kind: type[C], run: Run, given: Mapping[str, Any], trains: bool) -> tuple[C, bool]:
    """The run's stored settings with the given ones over them, and whether it has checkpoints."""
    given = _with_absolute_paths(kind().replace(**given).given())
    if os.path.abspath(run.path) in map(given.get, _MODELS):
        raise UserError(f"--output_dir={run} is the model to start from. Choose a new folder.")
    manifest = run.manifest
    if run.kind not in (None, kind):
        raise UserError(f"{run} holds another kind of run. Choose another --output_dir.")
    # Without checkpoints, what was derived earlier is worked out again.
    chosen, stored, known = {}, {}, kind.settings()
    if manifest:
        stored = {k: x.earlier for k, x in known.items() if x.earlier is not None}
        stored |= manifest.settings
    recorded = dict(stored)
    if run.exists and run.config.exists():
        chosen = kind().replace(**kind.read_settings(run.config, with_derived=False)).non_defaults()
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
    if kept := [f"--{known[k].flag}={_shown(v)}" for k, v in chosen.items() if k not in given]:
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


def _refuse_late_teaching(run: Run, given: Mapping[str, Any]) -> None:
    """Once a run has labelled its texts, or has settled on one stage, it would read neither."""
    if not (manifest := run.manifest):
        return
    has_one_stage = manifest.settings.get("self_training", False) is False
    if not (
        has_one_stage
        or (run.outcome and (not run.outcome.self_trains or run.student.labels.exists()))
    ):
        return
    for flag in ("teacher", "unlabeled_file"):
        named = json.loads(json.dumps(given.get(flag)))
        if named and named != manifest.settings.get(flag):
            raise UserError(
                f"{run} is past the point where it would read --{flag}. Leave it out to resume, "
                "or use a new --output_dir."
            )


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
    return given


def _shown(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that config.toml repeats the run from any folder."""
    for name, value in given.items():
        if name in ("input_file", "eval_file", "unlabeled_file") and isinstance(value, tuple):
            given[name] = absolute_patterns(value)
        elif value and (
            name in _PATHS or (name in (*_MODELS, "teacher") and Path(value).expanduser().exists())
        ):
            given[name] = os.path.abspath(os.path.expanduser(value))
    return given


def _refuse_contradictions(run: Run, asked: Sections, recorded: Mapping[str, Any]) -> None:
    values = json.loads(json.dumps(asked.as_dict()))
    start_flag = "init_checkpoint" if isinstance(asked, Config) else "model"
    for name, declared in asked.settings().items():
        if not declared.may_change and name in recorded and values[name] != recorded[name]:
            raise UserError(
                f"--{declared.flag}={values[name]} contradicts {run}, which was trained with "
                f"--{declared.flag}={recorded[name]}. Leave the flag out to resume, or use a new "
                f"--output_dir (with --{start_flag}={run} to start from its weights)."
            )


def _refuse_stored_imports(run: Run, config: Sections, given: Mapping[str, Any]) -> None:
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
