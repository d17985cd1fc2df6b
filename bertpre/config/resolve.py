"""Fills in what the user did not ask for. No code after it works out a default.

A given value beats `--init_checkpoint` and `--bert_config_file`, which beat the preset. The
recipe comes last, since it depends on the model, the data and the budget.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from bertpre import storage
from bertpre.config import BUDGETS, PRESETS, Budget, Config, FinetuneConfig, ModelConfig, recipes
from bertpre.config.hardware import USUAL_EVALUATION_TOKENS, Hardware, Workload
from bertpre.config.recipes import TaskRecipe
from bertpre.config.schema import settings_of
from bertpre.errors import UserError
from bertpre.models.architecture import Architecture
from bertpre.models.bert import Bert

C = TypeVar("C", Config, FinetuneConfig)
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
Values = dict[str, Any]  # every setting by its name; None until it is filled in
_TOKENS_PER_PARAMETER = 20
_FEWEST_STEPS = 500
_MOST_DEFAULT_EPOCHS = 40
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_OF_A_NEW_VOCABULARY = ("vocab_size", "vocab_type", "do_lower_case")
_DISTILLATION_TOKENS, _MOST_DISTILLATION_EPOCHS = 2e6, 10  # without a budget
_ROTARY_POSITIONS = 8192
_LONGEST_DISTILLED = 256  # by default, for an embedding model
FEWEST_EVALUATED = 16  # sequences or rows, however short --max_minutes is
_LONGER = "first run `bertpre pretrain` with --init_checkpoint and that --max_seq_length."


class Start(Protocol):
    """The pretrained model that a run starts from."""

    name: str
    architecture: Architecture
    sentence_options: dict[str, Any]
    max_length: int

    @property
    def embedding_length(self) -> int: ...


class DataSize(NamedTuple):
    """Of the training data."""

    vocab_size: int
    tokens: int
    examples: int = 1  # in fine-tuning, with
    longest: int = 1  # the tokens of the longest
    typical_document: int = 0  # in pretraining, the length of the one that the median token is in
    sources: tuple[int, ...] = ()  # with --input_weights, the tokens of each entry


class Facts(NamedTuple):
    """What the defaults depend on, beside the settings and the data."""

    start: Start | None = None
    trained: Architecture | None = None  # in the run's checkpoints, so nearly all is filled in
    hardware: Hardware = Hardware()

    @property
    def resumes(self) -> bool:
        return self.trained is not None


@dataclasses.dataclass(frozen=True)
class Resolved(Generic[C]):
    """A config that is filled in, with what follows from it on these devices."""

    config: C
    step: Workload
    hardware: Hardware
    share_of_minutes: float = 1.0  # for a stage that must leave time for the next

    @property
    def budget(self) -> Budget:
        budget = self.config.training.budget
        return budget._replace(minutes=self.share_of_minutes * budget.minutes)

    @property
    def model(self) -> Architecture:
        return self.step.model

    @property
    def replicas(self) -> int:
        return self.hardware.replicas(self.step)

    @property
    def micro_batches(self) -> int:
        """On each replica. It is not stored unless given, since a run may resume on others."""
        given = self.config.devices.gradient_accumulation_steps
        return given or self.hardware.micro_batches(self.step)


def batch_tokens(on_gpu: bool) -> int:
    """Of a batch that is only run forward: it fits a CPU's cache, or keeps a GPU busy."""
    return 16_384 if on_gpu else 4096


def check_length(length: int | None, start: Start) -> None:
    """Of --max_seq_length, for a trained model."""
    if (length or 0) > (most := start.architecture.max_position_embeddings):
        raise UserError(
            f"--max_seq_length={length} is beyond the {most:,} tokens that {start.name} can read "
            f"at once. Use --max_seq_length={most} or less. For a longer model, {_LONGER}"
        )


def untrained_length_warning(length: int | None, start: Start) -> str:
    """Empty unless --max_seq_length is more than a model has learned to read."""
    if (length or 0) <= (known := max(start.max_length, start.embedding_length)):
        return ""
    return (
        f"{start.name} was trained on up to {known:,} tokens, and may read --max_seq_length="
        f"{length} badly. To teach it that length, {_LONGER}"
    )


def with_sizes(asked: Config, facts: Facts) -> Config:
    """Fills in what the stages before training need: the model and the examples."""
    values = asked.as_dict()
    if facts.start:
        _fill_from_start(values, facts.start)
    elif values["bert_config_file"] and not facts.resumes:
        _fill(values, read_bert_config(Path(values["bert_config_file"])))
    elif not facts.resumes:
        is_fixed = any(values[name] for name in (*_SIZES, "num_train_steps", "num_train_epochs"))
        _fill(values, {"preset": "tiny" if is_fixed else "auto"})
    if not values["init_checkpoint"]:
        _fill_architecture(values)
    _fill_sizes(values)
    _fill_objective(values)
    return asked.with_derived(values)


def resolve_pretraining(asked: Config, data: DataSize, facts: Facts) -> Resolved[Config]:
    values = with_sizes(asked, facts).as_dict()
    base = facts.start.architecture if facts.start else facts.trained

    def model() -> Architecture:
        settings = values | {"vocab_size": data.vocab_size}
        if not base:
            return recipes.architecture_of(values).new(settings)
        return base.of(dataclasses.asdict(base) | settings)  # no flag sets ELECTRA's embedding size

    _fill_recipe(values, model(), data, facts)  # which gives the model its dropout
    step = _pretraining_workload(values, model(), facts)
    _fill_evaluation(values, step, facts.hardware)
    return Resolved(asked.with_derived(values), step, facts.hardware)


def read_bert_config(path: Path) -> dict[str, Any]:
    """The settings in a --bert_config_file from Google, Hugging Face or bertpre."""
    stated = storage.read_json(path, "Name a BERT config.json.")
    if (family := stated.get("model_type", "bert")) != "bert":
        raise UserError(
            f"{path} has model_type={family!r}, and --bert_config_file takes a BERT's. Give "
            "the sizes as flags, or start from that model with --init_checkpoint."
        )
    return model_fields(Bert, stated, str(path))


def model_fields(kind: type[Architecture], stated: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The sizes and constants in a config.json, checked as their flags would be."""
    try:
        known = kind.read_config(stated)
        values = {x.name: known[x.name] for x in dataclasses.fields(kind) if x.name in known}
        if "hidden_size" not in values:
            raise UserError(f"it has no hidden_size, so it is no config of a {kind.title}.")
        ModelConfig(**{k: v for k, v in values.items() if k in settings_of(ModelConfig)})
    except UserError as error:
        raise UserError(f"{name}: {str(error).removeprefix('--')}") from None
    return values


def _fill(values: Values, defaults: Mapping[str, Any]) -> None:
    values |= {k: v for k, v in defaults.items() if k in values and values[k] is None}


def replaces_vocabulary(vocab_size: int | None, start: Start) -> bool:
    return vocab_size not in (None, start.architecture.vocab_size)


def _check_layers(values: Values, start: Start) -> None:
    if (values["num_hidden_layers"] or 0) > (total := start.architecture.num_hidden_layers):
        raise UserError(
            f"--num_hidden_layers={values['num_hidden_layers']} is more than the {total} layers "
            f"of {start.name}. Give fewer, or leave it out."
        )


def _fill_from_start(values: Values, start: Start) -> None:
    free = (*_DROPOUTS, "max_position_embeddings")
    fixed = {k: v for k, v in dataclasses.asdict(start.architecture).items() if k not in free}
    _check_layers(values, start)
    if values["architecture"] not in (None, start.architecture.model_type):
        raise UserError(
            f"--architecture={values['architecture']} cannot be used with --init_checkpoint: "
            f"{start.name} is a {start.architecture.title}. Leave it out."
        )
    may_differ = ["num_hidden_layers"]
    if replaces_vocabulary(values["vocab_size"], start):
        may_differ += _OF_A_NEW_VOCABULARY
    defaults = {k: v.default for k, v in Config.settings().items() if k not in may_differ}
    for name in ["preset", "bert_config_file", "vocab_file", *_OF_A_NEW_VOCABULARY, *fixed]:
        if name in defaults and values[name] not in (defaults[name], fixed.get(name)):
            raise UserError(
                f"--{name}={values[name]} cannot be used with --init_checkpoint: the model config "
                f"and the tokenizer are those of {start.name}. Leave it out."
            )
    if values["objective"] == "distillation":
        _fill_distilled_length(values, start)
    _fill(values, fixed | {"max_seq_length": min(128, start.max_length)})
    positions = start.architecture.max_position_embeddings
    if start.architecture.position_table:  # which can grow
        positions = max(values["max_seq_length"], positions)
    _fill(values, {"max_position_embeddings": positions})


def _fill_distilled_length(values: Values, start: Start) -> None:
    if start.sentence_options:
        _fill(values, {"max_seq_length": min(_LONGEST_DISTILLED, start.embedding_length)})
    if (values["max_seq_length"] or 0) > start.architecture.max_position_embeddings:
        raise UserError(
            f"--max_seq_length={values['max_seq_length']} is beyond the "
            f"{start.architecture.max_position_embeddings} positions of {start.name}, which "
            "this run distils from. Shorten it."
        )


def _fill_architecture(values: Values) -> None:
    """Of a new model."""
    kind, segments = recipes.architecture_of(values), values["type_vocab_size"]
    if kind.has_nsp_head and segments in (0, 1):
        raise UserError(f"--type_vocab_size={segments} must be at least 2.")
    if not kind.has_nsp_head and segments:
        flag = "--bert_config_file" if values["bert_config_file"] else "--type_vocab_size"
        raise UserError(f"{kind.title} has no segments, so {flag} does not suit it. Leave it out.")
    if not kind.position_table:
        _fill(values, {"max_position_embeddings": _ROTARY_POSITIONS})


def _fill_sizes(values: Values) -> None:
    preset = PRESETS.get(values["preset"], PRESETS["tiny"])  # until `auto` has chosen
    positions = values["max_position_embeddings"]
    _fill(values, {"max_seq_length": min(preset.max_seq_length, positions or math.inf)})
    length = values["max_seq_length"]
    if positions and length > positions:
        raise UserError(
            f"--max_seq_length={length} is beyond the model's {positions:,} positions. Use "
            f"--max_seq_length={positions} or less, or raise --max_position_embeddings."
        )
    kind = recipes.architecture_of(values)
    _fill(values, recipes.sizes_of(preset, kind) | {"max_position_embeddings": length})
    constants = dataclasses.asdict(kind.of(values))
    _fill(values, {k: v for k, v in constants.items() if k not in _DROPOUTS})


def _fill_objective(values: Values) -> None:
    is_fast = values["recipe"] == "fast" and not values["init_checkpoint"]
    # A batch has some thirty times fewer pairs than masks, so NSP's gradient is mostly noise.
    _fill(values, {"nsp_loss_weight": 0.15 if is_fast else 1.0})
    _fill(values, {"masked_lm_prob": 0.3 if is_fast else 0.15})
    needed = math.ceil(values["masked_lm_prob"] * (values["max_seq_length"] - 2))
    _fill(values, {"max_predictions_per_seq": max(1, needed)})


def _fill_evaluation(values: Values, step: Workload, hardware: Hardware) -> None:
    length, tokens = values["max_seq_length"], batch_tokens(bool(hardware.gpu_bytes))
    count = USUAL_EVALUATION_TOKENS // 128
    affordable = hardware.evaluation_tokens(Budget.of(values).minutes, step) / min(length, 128)
    while count > max(affordable, FEWEST_EVALUATED):
        count //= 2
    _fill(values, {"max_eval_sequences": recipes.sequences_like(count, length)})
    at_once = recipes.sequences_like(tokens // 128, length)
    _fill(values, {"eval_batch_size": min(at_once, values["max_eval_sequences"])})


def _workload(values: Values, model: Architecture, length: int) -> Workload:
    masked = values.get("masked_lm_prob", 0.0)
    batch_size, recompute = values["train_batch_size"], values["recompute_activations"]
    optimizer, samples = str(values["optimizer"]).lower(), values.get("softmax_samples") or 0
    return Workload(model, batch_size, length, masked, recompute, optimizer, samples)


def _fill_recipe(values: Values, model: Architecture, data: DataSize, facts: Facts) -> None:
    length, is_classic = values["max_seq_length"], values["recipe"] == "classic"
    distils = values["objective"] == "distillation"
    is_exact = is_classic or values["init_checkpoint"]
    _fill(values, {"softmax_samples": 0 if is_exact else recipes.softmax_samples(model)})
    if distils and values["bow_loss_weight"]:
        raise UserError("--bow_loss_weight is no part of distillation. Leave it out.")
    is_wanted = not (is_exact or facts.resumes) and data.typical_document > length
    _fill(values, {"bow_loss_weight": recipes.BOW_LOSS_WEIGHT if is_wanted else 0.0})

    def planned_steps(batch_size: int) -> float:
        step = _pretraining_workload(values | {"train_batch_size": batch_size}, model, facts)
        steps_in_epoch = data.tokens / (batch_size * length)
        return facts.hardware.steps_within(Budget.of(values), steps_in_epoch, step)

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

    # The paper keeps its batch up to its longest sequences.
    as_length = math.ceil(length / 4) if is_classic else length
    batch_size = recipes.pretraining_batch_size(model, as_length)
    if not (is_classic or values["num_train_steps"]):  # a budget in steps leaves nothing to trade
        smallest = 4 if distils else 16  # there every token has a target, and not one in seven
        smallest = recipes.sequences_like(smallest, length)
        batch_size = recipes.halved_batch_size(batch_size, smallest, planned_steps, _FEWEST_STEPS)
    step = _pretraining_workload(values | {"train_batch_size": batch_size}, model, facts)
    _fill(values, {"train_batch_size": max(batch_size, facts.hardware.replicas(step))})

    steps = planned_steps(values["train_batch_size"])
    step_tokens = values["train_batch_size"] * length
    tokens, shares = steps * step_tokens, values["input_weights"]
    epochs = tokens / data.tokens
    if data.sources:  # those of the source that the average token is from
        epochs = tokens * sum(
            (x / sum(shares)) ** 2 / n for x, n in zip(shares, data.sources, strict=True)
        )
    if distils:
        _fill(values, recipes.distillation(model, steps))
    elif values["init_checkpoint"]:
        _fill(values, recipes.continued(model, steps, step_tokens))
    if is_classic:
        _fill(values, recipes.classic(model, steps))
    else:
        optimizer, counts = (values["optimizer"] or "muon").lower(), values["cooccurrence_init"]
        _fill(values, recipes.fast(model, steps, step_tokens, epochs, optimizer, counts))
    if values["optimizer"].lower() in ("adamw", "adam", "lamb", "adamp"):
        values["optimizer_args"] = recipes.adam_arguments(is_classic) | values["optimizer_args"]


def with_length(asked: FinetuneConfig, start: Start, resumes: bool) -> FinetuneConfig:
    """Fills in what reading a task's examples needs, and whether there may be a student."""
    values = asked.as_dict()
    _check_layers(values, start)
    if not resumes:
        _fill(values, {"windows": not values["max_seq_length"]})
        none: Values = dict.fromkeys(_DROPOUTS, 0.0)
        usual = dataclasses.replace(start.architecture, **none).for_fine_tuning()  # of its family
        values |= {name: getattr(usual, name) for name in _DROPOUTS if name not in asked.given()}
        if values["teacher"] and values["self_training"] is False:
            raise UserError("--teacher labels text for self-training. Leave out --noself_training.")
        if values["teacher"]:
            values["self_training"] = True
        if values["head"] == "cnn" or not values["baseline"]:
            _fill(values, {"self_training": False})
    _fill(values, {"max_seq_length": start.embedding_length})
    check_length(values["max_seq_length"], start)
    return asked.with_derived(values)


def resolve_finetuning(
    asked: FinetuneConfig, data: DataSize, recipe: TaskRecipe, facts: Facts
) -> Resolved[FinetuneConfig]:
    """`asked` comes from `with_length`."""
    assert facts.start, "fine-tuning starts from a model, or from its own checkpoint"
    values, hardware = asked.as_dict(), facts.hardware
    own = {x: values[x] for x in (*_DROPOUTS, "num_hidden_layers") if values[x] is not None}
    model = dataclasses.replace(facts.start.architecture, vocab_size=data.vocab_size, **own)
    usual_length = math.ceil(data.tokens / data.examples)

    def steps_in_minutes(size: int) -> float:
        step = _workload(values | {"train_batch_size": size}, model, usual_length)
        minutes = hardware.training_minutes(Budget.of(values).minutes, step)
        return minutes * hardware.steps_per_minute(step)

    smallest = recipe.smallest_batch_size
    size = max(smallest, recipes.finetuning_batch_size(model, data.examples))
    size = recipes.halved_batch_size(size, smallest, steps_in_minutes, 2 * _FEWEST_STEPS)
    _fill(values, {"train_batch_size": size})
    steps_in_epoch = math.ceil(data.examples / values["train_batch_size"])
    has_length = values["num_train_steps"] or values["num_train_epochs"]
    shares_minutes = values["self_training"] is not False and not facts.resumes
    if not has_length and (shares_minutes or not values["max_minutes"]):
        values["num_train_epochs"] = (recipe.epochs or recipes.finetuning_epochs)(steps_in_epoch)

    budget = Budget.of(values)
    if math.isinf(min(budget.steps, budget.epochs)):  # many minutes call for no longer warm-up
        budget = budget._replace(epochs=3)
    usual = _workload(values, model, usual_length)
    steps = hardware.steps_within(budget, steps_in_epoch, usual)
    _fill(values, recipes.finetuning(model, steps, recipe.learning_rate_factor))
    # The usual step decides how many GPUs to use, and the longest how to split it.
    hardware = hardware._replace(devices=hardware.replicas(usual), takes_all=True)
    return Resolved(asked.with_derived(values), usual._replace(length=data.longest), hardware)


def _pretraining_workload(values: Values, model: Architecture, facts: Facts) -> Workload:
    step = _workload(values, model, values["max_seq_length"])
    if values["objective"] != "distillation":
        return step
    # A run that resumes has its recipe already, so its own depth is estimate enough.
    teacher = facts.start.architecture if facts.start else model
    return step._replace(masked_fraction=0.0, teacher_layers=teacher.num_hidden_layers)
