"""Joins what the user asks for now with what the run folder holds, before any long work."""

import dataclasses
import functools
import json
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, cast

import loky
import numpy as np

from bertpre import storage
from bertpre.config import BUDGETS, PRESETS, Config, CorpusConfig, FinetuneConfig
from bertpre.config.hardware import BFLOAT16_HIDDEN_SIZE, Hardware
from bertpre.config.recipes import architecture_of, choose_sizes
from bertpre.config.resolve import (
    C,
    DataSize,
    Facts,
    read_bert_config,
    replaces_vocabulary,
    untrained_length_warning,
    with_length,
    with_sizes,
)
from bertpre.config.schema import Settings
from bertpre.config.urls import check_is_path, is_url
from bertpre.dataset.sizes import BYTES_PER_TOKEN, estimated_size, size_of
from bertpre.dataset.store import Store, open_store, read_store_record, store_made_from
from bertpre.errors import UserError
from bertpre.pretrained import PretrainedModel, open_model
from bertpre.read.content import PROSE, with_defaults_for
from bertpre.read.corpus import Corpus
from bertpre.read.files import (
    TAKE_URLS,
    absolute_patterns,
    check_output_dir,
    check_urls,
    find_files,
    local_entries,
)
from bertpre.run import Run
from bertpre.run.metrics import counted
from bertpre.run.timer import Timer, now
from bertpre.run.trackers import tracker_names
from bertpre.tasks.probe import ProbeFile
from bertpre.vocab.files import read_vocabulary_record
from bertpre.vocab.spiece import check_size

log = logging.getLogger(__name__)


_PATHS = ["vocab_file", "bert_config_file", "add_tokens", "train_file", "eval_file", "probe_file"]
_MODELS = ["init_checkpoint", "model"]
_SHORT_TEXTS_IN_DISTILLATION = 0.5  # so that queries and single sentences come out right too
_LETTERS_LIKE_A_TOKEN = 16  # in what they teach: context gains 0.1 nats on DNA, and 2 or 3 on prose
# On one core, roughly. A vocabulary is learned from 600 characters of text for each of its tokens.
_TOKENS_A_SECOND, _VOCABULARY_TOKENS_A_SECOND = 1e6, 600


@dataclasses.dataclass
class Plan(Generic[C]):
    run: Run
    asked: C  # now or earlier
    start: PretrainedModel | None = None
    started: float = dataclasses.field(default_factory=now)  # when the command did
    probe_file: ProbeFile | None = None

    def __post_init__(self) -> None:
        self.trained = self.run.manifest  # as the command found it
        self.resumes = self.trained is not None  # so most of its settings are fixed
        _ = self.config  # which refuses what cannot work
        self.timer = Timer(
            self.asked.training.budget.minutes, self.started, self.run.seconds_waited
        )

    def facts(self, hardware: Hardware) -> Facts:
        return Facts(self.start, self.trained.model if self.trained else None, hardware)

    @property
    def config(self) -> C:
        """Filled in as far as it can be before the data and the devices are known."""
        if isinstance(self.asked, Config):
            return cast(C, with_sizes(self.asked, self.facts(Hardware())))
        assert self.start, "fine-tuning starts from a model, or from its own checkpoint"
        return with_length(self.asked, self.start, self.resumes)

    @functools.cached_property
    def text_size(self) -> DataSize:
        """Of a pretraining run: that of the token store or, before there is one, an estimate."""
        assert isinstance(self.asked, Config)
        corpus, vocab = self.asked.corpus, with_sizes(self.asked, self.facts(Hardware())).vocab
        if store := self.store():
            return size_of(store, corpus.shares)
        return estimated_size(corpus, vocab)

    def store(self) -> Store | None:
        """Unchecked. None if the run has none yet, or one that the weights will replace."""
        assert isinstance(self.asked, Config)
        if not (self.run.data / storage.RECORD).exists():
            return None
        store, weights = open_store(self.run.data, check=()), self.asked.corpus.input_weights
        return store if len(weights) in (0, len(store.spans("train"))) else None

    @property
    def learns_vocabulary(self) -> bool:
        """Of a pretraining run: whether its vocabulary comes from its own text."""
        config = cast(Config, self.config)
        if self.start:
            return replaces_vocabulary(config.vocab.vocab_size, self.start)
        if config.model.init_checkpoint:  # the run resumes, and does not open that model
            return "vocab_size" in read_vocabulary_record(self.run.vocab)["made_from"]["settings"]
        return not config.vocab.vocab_file

    @property
    def is_unsized(self) -> bool:
        """Whether `--preset=auto` has yet to choose."""
        values = self.config.as_dict()
        return values.get("preset") == "auto" and not (self.resumes or values["bert_config_file"])

    @property
    def wants_bfloat16(self) -> bool:
        """On a CPU. A run that resumes keeps its precision."""
        if self.trained:
            return self.trained.precision == "bfloat16"
        model = vars(self.start.architecture) if self.start else self.config.as_dict()
        return model["hidden_size"] >= BFLOAT16_HIDDEN_SIZE

    def save(self) -> None:
        storage.write_file(self.run.config, self.config.to_toml())


def _check_weights(corpus: CorpusConfig, run: Run, keeps_store: bool) -> None:
    if not (weights := corpus.input_weights):
        return
    flag, entries = f"--input_weights={_shown(weights)}", len(corpus.input_file)
    if len(weights) != entries:
        raise UserError(
            f"{flag} has {counted(len(weights), 'weight')}, but --input_file has {entries}: "
            f"{_shown(corpus.input_file)}. Give one weight to each entry; a folder or a glob in "
            "quotes is one. --input_weights= with no value takes the weights away."
        )
    if not any(weights):
        raise UserError(f"{flag} leaves nothing to train on. Give some entry a weight above 0.")
    is_kept = keeps_store and (run.data / storage.RECORD).exists()
    if is_kept and len(open_store(run.data, check=()).spans("train")) != entries:
        raise UserError(
            f"{run.data} was not prepared as {entries} sources, so {flag} cannot apply to it. "
            f"Use `bertpre pretrain` and a new --output_dir, with --init_checkpoint={run} to "
            "start from this model."
        )


def plan_pretraining(
    run: Run,
    given: Mapping[str, Any],
    reads_text: bool = True,
    trains: bool = True,
    started: float | None = None,
) -> Plan[Config]:
    started = started or now()
    asked, resumes = _over_stored(Config, run, given, trains)
    _check_weights(asked.corpus, run, resumes or not reads_text)
    for flag in ("input_file", "eval_file"):
        if reads_text and (named := local_entries(getattr(asked.corpus, flag))):
            find_files(named, flag)
            check_output_dir(run.path, named, flag)
    unread = {} if reads_text else {"input_file": (), "eval_file": ()}
    reads_text &= _check_urls(run, asked.as_dict() | unread)
    # Before the text is first read, which may mean a long download.
    probe = ProbeFile.read(name) if (name := asked.as_dict()["probe_file"]) else None
    if resumes:
        return Plan(run, asked, None, started, probe)
    asked = _for_content(asked, run, reads_text)
    if asked.model.init_checkpoint:
        start = open_model(asked.model.init_checkpoint)
        asked = _for_start(asked, start)
        asked = asked.replace(init_checkpoint=start.pinned_name or asked.model.init_checkpoint)
        return Plan(run, asked, start.read_now() if trains else start, started, probe)
    if asked.examples.objective == "distillation":
        raise UserError("--objective=distillation needs a model: name one with --init_checkpoint.")
    if asked.vocab.add_tokens:
        raise UserError("--add_tokens extends a trained model: name one with --init_checkpoint.")
    if not (kind := architecture_of(asked.as_dict())).has_nsp_head:
        if asked.given().get("objective", "mlm") != "mlm":
            raise UserError(
                f"{kind.title} has no segments and no NSP head. Use --objective=mlm, or "
                "--architecture=bert."
            )
        asked = asked.with_derived({"objective": "mlm"})
    names_a_size = asked.model.preset in PRESETS or asked.model.bert_config_file
    if run.vocab.exists() and not (reads_text and names_a_size):  # the learned vocabulary stays
        learned = read_vocabulary_record(run.vocab)["made_from"]["settings"]
        size = asked.vocab.vocab_size or learned.get("vocab_size")
        asked = asked.with_derived({"vocab_size": size})
    plan = Plan(run, asked, None, started, probe)
    if not plan.config.vocab.vocab_file:
        check_size(plan.config.vocab.vocab_size)
    return plan


def _for_content(asked: Config, run: Run, reads_text: bool) -> Config:
    """With the defaults that suit a text that is not prose."""
    content = PROSE
    if reads_text and asked.corpus.input_file:
        content = Corpus(asked.corpus).content()
    elif (run.data / storage.RECORD).exists():
        content = read_store_record(run.data)["corpus"].get("content", PROSE)
    if not content:
        return asked
    record = read_vocabulary_record(run.vocab) if run.vocab.exists() else None
    return with_defaults_for(content, asked, record["made_from"]["settings"] if record else {})


def _check_urls(run: Run, settings: Mapping[str, Any]) -> bool:
    """False if a server is away, and the token store stands in for its text."""
    trained_with = manifest.settings if (manifest := run.manifest) else {}
    return check_urls(settings, trained_with, store_made_from(run.data))


def _for_start(asked: Config, start: PretrainedModel) -> Config:
    """With the objective and the casing that suit the starting model, unless they are given."""
    given, derived = asked.given(), dict[str, Any]()
    if has_new_vocabulary := replaces_vocabulary(asked.vocab.vocab_size, start):
        check_size(given.get("vocab_size", 0))
        upper, lower = start.tokenizer.encode_texts(["The", "the"]).rows()
        derived["do_lower_case"] = np.array_equal(upper, lower)
    is_cut = (asked.model.num_hidden_layers or math.inf) < start.architecture.num_hidden_layers
    changes = is_cut or has_new_vocabulary or asked.vocab.add_tokens
    if is_cut or (changes and start.sentence_options):
        derived["objective"] = "distillation"
    if (derived | given).get("objective") != "distillation":
        asked = _for_masked_lm(asked, start)
    elif changes:
        start.check_vectors()
        derived["short_seq_prob"] = _SHORT_TEXTS_IN_DISTILLATION
    else:
        raise UserError(
            f"--objective=distillation has nothing to teach a copy of {start.name}. Give fewer "
            "--num_hidden_layers or another --vocab_size."
        )
    return asked.with_derived({k: v for k, v in derived.items() if k not in given})


def _for_masked_lm(asked: Config, start: PretrainedModel) -> Config:
    if start.sentence_options and "objective" not in asked.given():
        raise UserError(
            f"{start.name} is an embedding model, and masked LM would ruin its vectors. To adapt "
            "it to your text, use `bertpre finetune --task=embedding`. To make a plain masked "
            "language model of it, give --objective=mlm."
        )
    if not start.architecture.has_nsp_head:
        if asked.given().get("objective", "mlm") != "mlm":
            raise UserError(f"{start.name} has no NSP head. Leave out --objective, or use mlm.")
        log.info("%s has no NSP head, so it continues with masked LM alone.", start.name)
        asked = asked.with_derived({"objective": "mlm"})
    if start.objective != asked.examples.objective and "objective" not in asked.given():
        log.warning(
            "%s was trained with --objective=%s, and this run has the default, %s.",
            start.name, start.objective, asked.examples.objective,
        )  # fmt: skip
    return asked


def plan_finetuning(
    run: Run, given: Mapping[str, Any], started: float | None = None
) -> Plan[FinetuneConfig]:
    started = started or now()
    asked, resumes = _over_stored(FinetuneConfig, run, given, trains=True)
    if not asked.finetuning.model or not asked.finetuning.train_file:
        raise UserError("Name the model with --model, and the labelled table with --train_file.")
    _refuse_late_teaching(run, {k: v for k, v in asked.given().items() if given.get(k)})
    _check_urls(run, asked.as_dict())
    if given.get("unlabeled_file") and not resumes:
        find_files(asked.finetuning.unlabeled_file, "unlabeled_file")
    if newest := run.checkpoints.newest_record():
        return Plan(run, asked, PretrainedModel.from_checkpoint(run, newest), started)
    start = open_model(asked.finetuning.model).read_now()
    plan = Plan(
        run, asked.replace(model=start.pinned_name or asked.finetuning.model), start, started
    )
    if warning := untrained_length_warning(asked.finetuning.max_seq_length, start):
        log.warning("%s", warning)
    return plan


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


def _replaced_budgets(given: Mapping[str, Any]) -> set[str]:
    """A new budget is the whole budget."""
    return set(BUDGETS) if given.keys() & BUDGETS else set()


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


def _over_stored(kind: type[C], run: Run, given: Mapping[str, Any], trains: bool) -> tuple[C, bool]:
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
    if kept := [f"--{k}={_shown(v)}" for k, v in chosen.items() if k not in given]:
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
    has_one_stage = manifest.settings["self_training"] is False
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
        elif start and _is_pinned(start, given[flag]):
            log.info("%s began from %s, and resumes from its own checkpoint.", run, start)
            given[flag] = start
    return given


def _is_pinned(stored: str, given: str) -> bool:
    """Whether a run stores this Hub model with its commit. A branch may have moved since."""
    name, _, revision = given.partition("@")
    commit = revision if re.fullmatch("[0-9a-f]{7,40}", revision) else ""
    return not os.path.isabs(name) and stored.startswith(f"{name}@{commit}")


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """So that config.toml repeats the run from any folder."""
    for name, value in given.items():
        if name in ("input_file", "eval_file", "unlabeled_file") and isinstance(value, tuple):
            given[name] = absolute_patterns(value)
        elif is_url(value):
            if name not in TAKE_URLS:
                check_is_path(name, value)
        elif value and (
            name in _PATHS or (name in (*_MODELS, "teacher") and Path(value).expanduser().exists())
        ):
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


def preparing_seconds(plan: Plan[Any]) -> float:
    """An estimate, for the vocabulary and the token store that a run still lacks."""
    if not isinstance(plan.asked, Config) or (plan.run.data / storage.RECORD).exists():
        return 0.0
    config, tokens = plan.config, plan.text_size.tokens
    cores = min(config.corpus.num_workers or loky.cpu_count(), 8)  # one process reads for all
    seconds = tokens / (cores * _TOKENS_A_SECOND)
    size = config.vocab.vocab_size
    if not plan.run.vocab.exists() and plan.learns_vocabulary:
        seconds += min(size, tokens * BYTES_PER_TOKEN / 600) / _VOCABULARY_TOKENS_A_SECOND
    return seconds


def choose_auto_sizes(plan: Plan[Any], hardware: Hardware) -> None:
    """For a plan that `is_unsized`."""
    values, tokens = plan.asked.as_dict(), plan.text_size.tokens
    has_letters = values["vocab_type"] == "char"
    worth = 1 / _LETTERS_LIKE_A_TOKEN if has_letters else 1
    slower = hardware._replace(flops_per_second=worth * hardware.flops_per_second)
    sizes = choose_sizes(values, math.ceil(worth * tokens), slower)
    if has_letters and sizes.keys() >= {"hidden_size", "num_attention_heads"}:
        # Each head starts on one neighbour, and a motif is wider than three letters.
        sizes["num_attention_heads"] = max(4, sizes["num_attention_heads"])
    plan.asked = plan.asked.with_derived(sizes | {"preset": "auto"})
    model = plan.config.model
    log.info(
        "--preset=auto, for about %s tokens of text at %s GFLOP/s: %d layers, a hidden size of %d "
        "and a vocabulary of %s.",
        f"{tokens:,}", f"{hardware.flops_per_second / 1e9:,.0f}", model.num_hidden_layers,
        model.hidden_size, f"{plan.config.vocab.vocab_size:,}",
    )  # fmt: skip
