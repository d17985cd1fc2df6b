"""Turns what the user asked for into what the run does. All defaults are filled in here.

A given value beats `--init_checkpoint` and `--bert_config_file`, which beat the preset. The
recipe comes last, since it depends on the model, the data and the budget.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, overload

from bertpre.config import recipes, resolved
from bertpre.config.bert import FAMILY_FIELDS, PRESETS, BertConfig
from bertpre.config.config import BUDGETS, Config, FinetuneConfig, read_bert_config
from bertpre.config.hardware import Hardware, Workload
from bertpre.config.resolved import Budget, Finetuning, Pretraining
from bertpre.errors import UserError

Values = dict[str, Any]  # every setting by its key; None until it is filled in

_TOKENS_PER_PARAMETER = 20
_FEWEST_STEPS = 500
_MOST_DEFAULT_EPOCHS = 40
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_WHEN = {True: "always", False: "never", None: "auto"}
_OF_A_NEW_VOCABULARY = ("vocab_size", "vocab_type", "do_lower_case")
_DISTILLATION_TOKENS, _MOST_DISTILLATION_EPOCHS = 2e6, 10  # without a budget
_LONGEST_DISTILLED = 256  # by default, for an embedding model


class Start(Protocol):
    """The pretrained model that a run starts from."""

    name: str
    config: BertConfig
    sentence_options: dict[str, Any]
    max_length: int

    @property
    def embedding_length(self) -> int: ...


class Data(NamedTuple):
    """The training data, in brief."""

    vocab_size: int
    tokens: int
    examples: int = 1  # in fine-tuning, with
    longest: int = 1  # the tokens of the longest, and
    shown: Mapping[str, str] = {}  # the settings that the tables showed, such as the task


class Facts(NamedTuple):
    """What the defaults depend on, beside the settings."""

    start: Start | None = None
    resumes: bool = False  # so the stored run has filled in nearly everything
    data: Data | None = None  # before it is known, the recipe is provisional and is not stored
    hardware: Hardware = Hardware()
    trained: BertConfig | None = None  # the model in the run's own checkpoints


@overload
def resolve(asked: Config, facts: Facts) -> Pretraining: ...
@overload
def resolve(asked: FinetuneConfig, facts: Facts) -> Finetuning: ...
def resolve(asked: Config | FinetuneConfig, facts: Facts) -> Pretraining | Finetuning:
    return _pretraining(asked, facts) if isinstance(asked, Config) else _finetuning(asked, facts)


def _fill(values: Values, defaults: Mapping[str, Any]) -> None:
    values |= {k: v for k, v in defaults.items() if k in values and values[k] is None}


def _pretraining(asked: Config, facts: Facts) -> Pretraining:
    values = asked.as_dict()
    if base := (facts.start.config if facts.start else facts.trained):
        values |= {name: getattr(base, name) for name in FAMILY_FIELDS}
    if facts.start:
        _fill_from_start(values, facts.start)
    elif values["bert_config_file"] and not facts.resumes:
        _fill(values, read_bert_config(Path(values["bert_config_file"])))
    _fill_sizes(values)
    if values["type_vocab_size"] < 2 and not values["init_checkpoint"]:
        raise UserError(f"--type_vocab_size={values['type_vocab_size']} must be at least 2.")
    _fill_objective(values)
    without_recipe = dict(values)
    data = facts.data or Data(values["vocab_size"], tokens=10**7)
    _fill_recipe(values, data, facts)

    model = BertConfig.of(values | {"vocab_size": data.vocab_size})
    step = _pretraining_workload(values, model, facts)
    distils = values["objective"] == "distillation"
    return Pretraining(
        asked.with_derived(values if facts.data else without_recipe),
        model,
        *_optimization_and_training(values, step, facts.hardware),
        step,
        asked.corpus,
        _record(resolved.Vocabulary, values),
        _record(resolved.Examples, values | {"objective": "mlm"} if distils else values),
        values["recipe"],
        values["word_matching"],
        values["cooccurrence_init"],
        values["init_checkpoint"] or "",
        distils,
    )


def replaces_vocabulary(vocab_size: int | None, start: Start) -> bool:
    return vocab_size not in (None, start.config.vocab_size)


def _fill_from_start(values: Values, start: Start) -> None:
    free = (*_DROPOUTS, "max_position_embeddings")
    fixed = {k: v for k, v in start.config.stock_fields().items() if k not in free}
    total = start.config.num_hidden_layers
    if (values["num_hidden_layers"] or 0) > total:
        raise UserError(
            f"--num_hidden_layers={values['num_hidden_layers']} is more than the {total} layers "
            f"of {start.name}. Give fewer, or leave it out."
        )
    may_differ = ["num_hidden_layers"]
    if replaces_vocabulary(values["vocab_size"], start):
        may_differ += _OF_A_NEW_VOCABULARY
    for name in ["preset", "bert_config_file", "vocab_file", *_OF_A_NEW_VOCABULARY, *fixed]:
        if name not in may_differ and values[name] not in (
            Config.settings()[name].default,
            fixed.get(name),
        ):
            raise UserError(
                f"--{name}={values[name]} cannot be used with --init_checkpoint: the model config "
                f"and the tokenizer are those of {start.name}. Leave it out."
            )
    if values["objective"] == "distillation":
        _fill_distilled_length(values, start)
    _fill(values, fixed | {"max_seq_length": min(128, start.max_length)})
    positions = max(values["max_seq_length"], start.config.max_position_embeddings)
    _fill(values, {"max_position_embeddings": positions})


def _fill_distilled_length(values: Values, start: Start) -> None:
    if start.sentence_options:
        _fill(values, {"max_seq_length": min(_LONGEST_DISTILLED, start.embedding_length)})
    if (values["max_seq_length"] or 0) > start.config.max_position_embeddings:
        raise UserError(
            f"--max_seq_length={values['max_seq_length']} is beyond the "
            f"{start.config.max_position_embeddings} positions of {start.name}, which this run "
            "distils from. Shorten it."
        )


def _fill_sizes(values: Values) -> None:
    preset = PRESETS.get(values["preset"], PRESETS["tiny"])  # until `auto` has chosen
    positions = values["max_position_embeddings"]
    _fill(values, {"max_seq_length": min(preset.max_seq_length, positions or math.inf)})
    length = values["max_seq_length"]
    if positions and length > positions:
        raise UserError(
            f"--max_seq_length={length} is beyond the position table's {positions} rows. "
            "Shorten it, or raise --max_position_embeddings."
        )
    _fill(values, preset._asdict() | {"max_position_embeddings": length})
    constants = dataclasses.asdict(BertConfig.of(values))
    _fill(values, {k: v for k, v in constants.items() if k not in _DROPOUTS})


def _fill_objective(values: Values) -> None:
    is_fast = values["recipe"] == "fast" and not values["init_checkpoint"]
    # A batch has some thirty times fewer pairs than masks, so NSP's gradient is mostly noise.
    _fill(values, {"nsp_loss_weight": 0.15 if is_fast else 1.0})
    _fill(values, {"masked_lm_prob": 0.3 if is_fast else 0.15})
    needed = math.ceil(values["masked_lm_prob"] * (values["max_seq_length"] - 2))
    _fill(values, {"max_predictions_per_seq": max(1, needed)})


def _fill_recipe(values: Values, data: Data, facts: Facts) -> None:
    model = BertConfig.of(values | {"vocab_size": data.vocab_size})
    length, is_classic = values["max_seq_length"], values["recipe"] == "classic"
    distils = values["objective"] == "distillation"
    is_exact = is_classic or values["init_checkpoint"]
    _fill(values, {"softmax_samples": 0 if is_exact else recipes.softmax_samples(model)})

    def planned_steps(batch_size: int) -> float:
        step = _pretraining_workload(values | {"train_batch_size": batch_size}, model, facts)
        steps_in_epoch = data.tokens / (batch_size * length)
        return steps_within(Budget.of(values), steps_in_epoch, step, facts.hardware)

    given_budgets = [name for name in BUDGETS if values[name]]
    if not given_budgets and distils:
        wanted = math.ceil(_DISTILLATION_TOKENS / data.tokens)
        values["num_train_epochs"] = min(_MOST_DISTILLATION_EPOCHS, wanted)
    elif not given_budgets:
        wanted = math.ceil(_TOKENS_PER_PARAMETER * model.parameters / data.tokens)
        values["num_train_epochs"] = min(_MOST_DEFAULT_EPOCHS, wanted)
    elif given_budgets == ["max_minutes"] and facts.hardware.gpu_bytes and not facts.resumes:
        # In a few minutes, a GPU would take a small model through a small text hundreds of times.
        values["num_train_epochs"] = _MOST_DEFAULT_EPOCHS

    batch_size = recipes.batch_size(model)
    if not (is_classic or values["num_train_steps"]):  # a budget in steps leaves nothing to trade
        smallest = 4 if distils else 16  # there every token has a target, and not one in seven
        batch_size = recipes.halved_batch_size(batch_size, smallest, planned_steps, _FEWEST_STEPS)
    _fill(values, {"train_batch_size": batch_size})

    steps = planned_steps(values["train_batch_size"])
    epochs = steps * values["train_batch_size"] * length / data.tokens
    if distils:
        _fill(values, recipes.distillation(model, steps))
    elif values["init_checkpoint"]:
        _fill(values, recipes.continued(model, steps))
    if is_classic:
        _fill(values, recipes.classic(model, steps))
    else:
        optimizer = (values["optimizer"] or "muon").lower()
        _fill(values, recipes.fast(model, steps, epochs, optimizer, values["cooccurrence_init"]))
    if values["optimizer"].lower() in ("adamw", "adam", "lamb", "adamp"):
        values["optimizer_args"] = recipes.adam_arguments(is_classic) | values["optimizer_args"]


def _finetuning(asked: FinetuneConfig, facts: Facts) -> Finetuning:
    values, start = asked.as_dict(), facts.start
    assert start, "fine-tuning starts from a model, or from its own checkpoint"
    if values["num_hidden_layers"] not in (None, start.config.num_hidden_layers):
        raise UserError(
            f"--num_hidden_layers={values['num_hidden_layers']} contradicts {start.name}, which "
            f"has {start.config.num_hidden_layers}. Leave it out, or use a new --output_dir."
        )
    if not facts.resumes:
        _fill_stages(values)
    _fill(values, {"max_seq_length": start.embedding_length})
    if values["max_seq_length"] > start.config.max_position_embeddings:
        raise UserError(
            f"--max_seq_length={values['max_seq_length']} is beyond the "
            f"{start.config.max_position_embeddings} rows of {start.name}'s position table. "
            "Shorten it, or first pretrain at that length with --init_checkpoint."
        )
    data = facts.data or Data(start.config.vocab_size, tokens=1)
    _fill(values, data.shown)
    dropouts = {name: values[name] for name in _DROPOUTS}
    model = dataclasses.replace(start.config, vocab_size=data.vocab_size, **dropouts)

    has_length = values["num_train_steps"] or values["num_train_epochs"]  # which assume 32
    usual_size = recipes.finetuning_batch_size(model, data.examples, values["task"])
    batch_size = 32 if has_length else usual_size
    usual_length = math.ceil(data.tokens / data.examples)

    def steps_in_minutes(size: int) -> float:
        step = _workload(values | {"train_batch_size": size}, model, usual_length)
        return (values["max_minutes"] or math.inf) * facts.hardware.steps_per_minute(step)

    if not has_length and values["task"] != "embedding":  # whose negatives are its batch
        batch_size = recipes.halved_batch_size(batch_size, 8, steps_in_minutes, 2 * _FEWEST_STEPS)
    _fill(values, {"train_batch_size": batch_size})
    steps_in_epoch = math.ceil(data.examples / values["train_batch_size"])
    shares_minutes = values["self_training"] is not False and not facts.resumes
    if not has_length and (shares_minutes or not values["max_minutes"]):
        values["num_train_epochs"] = recipes.finetuning_epochs(steps_in_epoch, values["task"])
    budget = Budget.of(values)
    if math.isinf(min(budget.steps, budget.epochs)):  # many minutes call for no longer warm-up
        budget = budget._replace(epochs=3)
    usual_step = _workload(values, model, usual_length)
    steps = steps_within(budget, steps_in_epoch, usual_step, facts.hardware)
    _fill(values, recipes.finetuning(model, steps, values["task"], bool(start.sentence_options)))

    step = _workload(values, model, data.longest)
    return Finetuning(
        asked.with_derived(values) if facts.data else asked,
        model,
        *_optimization_and_training(values, step, facts.hardware),
        step,
        asked.reading,
        _record(resolved.TaskSettings, values | {"self_training": _WHEN[values["self_training"]]}),
    )


def _fill_stages(values: Values) -> None:
    _fill(values, {"windows": not values["max_seq_length"]})
    if values["teacher"]:
        if values["self_training"] is False:
            raise UserError("--teacher labels text for self-training. Leave out --noself_training.")
        values["self_training"] = True
    has_length = values["num_train_steps"] or values["num_train_epochs"]
    if has_length or values["head"] == "cnn" or not values["baseline"]:
        _fill(values, {"self_training": False})


def steps_within(
    budget: Budget, steps_in_epoch: float, step: Workload, hardware: Hardware
) -> float:
    """For a budget in minutes, an estimate."""
    by_minutes = budget.minutes * hardware.steps_per_minute(step)
    return min(budget.steps, budget.epochs * steps_in_epoch, by_minutes)


def _workload(values: Values, model: BertConfig, length: int) -> Workload:
    masked = values.get("masked_lm_prob", 0.0)
    batch_size, recompute = values["train_batch_size"], values["recompute_activations"]
    optimizer, samples = str(values["optimizer"]).lower(), values.get("softmax_samples") or 0
    return Workload(model, batch_size, length, masked, recompute, optimizer, samples)


def _pretraining_workload(values: Values, model: BertConfig, facts: Facts) -> Workload:
    step = _workload(values, model, values["max_seq_length"])
    if values["objective"] != "distillation":
        return step
    # A run that resumes has its recipe already, so its own depth is estimate enough.
    teacher = facts.start.config if facts.start else model
    return step._replace(masked_fraction=0.0, teacher_layers=teacher.num_hidden_layers)


def _optimization_and_training(
    values: Values, step: Workload, hardware: Hardware
) -> tuple[resolved.Optimization, resolved.Training]:
    """What depends on the devices is not stored, since a run may resume on others."""
    here = values | {"budget": Budget.of(values), "replicas": hardware.replicas(step)}
    _fill(here, {"gradient_accumulation_steps": hardware.micro_batches(step)})
    return _record(resolved.Optimization, here), _record(resolved.Training, here)


def _record(kind: Any, values: Values) -> Any:
    """A setting that is still None has no value to fill in, and takes the record's blank."""
    flags = {name: declared.flag for name, declared in Config.settings().items()}
    named = {flags.get(name, name): value for name, value in values.items() if value is not None}
    return kind(**{name: named[name] for name in kind._fields if name in named})
