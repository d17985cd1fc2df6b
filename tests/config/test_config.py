import dataclasses
import json
import math
from types import SimpleNamespace

import pytest

from bertpre.config import PRESETS, Config, FinetuneConfig
from bertpre.config.hardware import Hardware
from bertpre.config.recipes import TaskRecipe
from bertpre.config.resolve import DataSize, Facts, resolve_finetuning, with_length, with_sizes
from bertpre.config.schema import settings_of
from bertpre.errors import UserError
from bertpre.models.bert import Bert
from bertpre.models.modernbert import ModernBert
from tests.helpers import resolved

BASE = Bert.of(PRESETS["base"]._asdict() | {"vocab_size": 30522, "max_position_embeddings": 512})


def test_a_config_survives_toml(tmp_path):
    config = Config().replace(
        input_file=['a "b".txt', "한글/*"],
        optimizer="lamb",
        optimizer_args={"beta_1": 0.8},
        pack=False,
    )
    config.save(tmp_path / "c.toml")
    assert Config.load(tmp_path / "c.toml") == config


@pytest.mark.parametrize("kind", [Config, FinetuneConfig])
def test_no_two_sections_share_a_name(kind):
    assert sum(len(settings_of(section)) for section in kind.sections().values()) == len(
        kind.settings()
    )


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("lerning_rate = 1", "Did you mean learning_rate?"),
        ("[traning]\nlog_steps = 1", "Did you mean training?"),
        ('preset = "tini"', "Did you mean tiny?"),
        ('train_batch_size = "8"', "takes a whole number"),
        ("masked_lm_prob = 15", "must be below 1"),
        ("learning_rate = nan", "finite"),
        ("format_version = 99", "Upgrade bertpre"),
        ("a = ", "not valid UTF-8 TOML"),
    ],
)
def test_a_mistake_in_toml_is_named_with_its_file(tmp_path, toml, message):
    (tmp_path / "c.toml").write_text(toml)
    with pytest.raises(UserError, match=r"c\.toml") as caught:
        Config.load(tmp_path / "c.toml")
    assert message in str(caught.value)


def test_flags_beat_the_bert_config_which_beats_the_preset(tmp_path):
    (tmp_path / "bert.json").write_text(json.dumps({"hidden_size": 64, "num_hidden_layers": 5}))
    asked = Config().replace(preset="mini", bert_config_file=tmp_path / "bert.json", hidden_size=32)
    model = with_sizes(asked, Facts()).model
    assert (model.hidden_size, model.num_hidden_layers, model.intermediate_size) == (32, 5, 1024)


def test_base_has_the_published_number_of_parameters():
    assert BASE.parameters == 110_106_428


def open_settings(config):
    """Those that are None, though their type does not allow it."""
    fields = [x for kind in config.sections().values() for x in dataclasses.fields(kind)]
    values = config.as_dict()
    return [x.name for x in fields if values[x.name] is None and "None" not in str(x.type)]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resolves_with_no_value_left_open(preset):
    found = resolved(preset=preset)
    assert not open_settings(found.config)
    assert None not in vars(found.model).values()
    assert 1 <= found.budget.epochs <= 40
    assert found.budget.minutes == math.inf


def test_a_config_knows_what_was_given_even_at_its_default():
    config = Config().replace(preset="tiny", learning_rate=0.1).replace(learning_rate=None)
    assert config.given() == with_sizes(config, Facts()).given() == {"preset": "tiny"}
    assert Config(hidden_size=8).given() == {"hidden_size": 8}


def test_dropout_follows_the_number_of_epochs():
    assert resolved(num_train_epochs=1).model.hidden_dropout_prob == 0
    assert resolved(num_train_epochs=40).model.hidden_dropout_prob > 0
    assert resolved(tokens=10**4, max_minutes=5).model.hidden_dropout_prob > 0


def test_the_classic_recipe_is_the_papers():
    values = resolved(recipe="classic", preset="base", num_train_steps=10**6).config.as_dict()
    paper = {
        "optimizer": "adamw",
        "optimizer_args": {"beta_2": 0.999, "epsilon": 1e-6},
        "learning_rate": 1e-4,
        "num_warmup_steps": 10_000,
        "schedule": "linear",
        "weight_decay": 0.01,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "masked_lm_prob": 0.15,
        "train_batch_size": 256,
    }
    assert {name: values[name] for name in paper} == paper


@pytest.mark.parametrize(
    ("length", "gpu_bytes", "at_once", "in_all"),
    [(128, 0, 32, 1024), (128, 4e10, 128, 1024), (8192, 0, 1, 16), (8192, 4e10, 2, 16)],
)
def test_held_out_batches_are_sized_in_tokens(length, gpu_bytes, at_once, in_all):
    found = resolved(hardware=Hardware(gpu_bytes=gpu_bytes), max_seq_length=length).config.training
    assert (found.eval_batch_size, found.max_eval_sequences) == (at_once, in_all)


def planned(rows, model=BASE, hardware=Hardware(1e12), longest=32, **settings):  # noqa: B008
    limit = model.max_position_embeddings
    start = SimpleNamespace(architecture=model, embedding_length=limit, sentence_options={})
    asked = with_length(FinetuneConfig(**settings), start, resumes=False)
    size = DataSize(30522, 32 * rows, rows, longest)
    return resolve_finetuning(asked, size, TaskRecipe(), Facts(start, hardware=hardware))


def fine_tuning(rows, **settings):
    return planned(rows, **settings).config


@pytest.mark.parametrize("hardware", [Hardware(), Hardware(3e13, 8, gpu_bytes=4e10)])
def test_fine_tuning_is_planned_by_the_usual_text_and_not_by_the_models_limit(hardware):
    def plan(limit, longest):
        model = ModernBert.of(vars(BASE) | {"max_position_embeddings": limit})
        found = planned(5000, model, hardware, longest, max_minutes=30)
        return found.config.training, found.config.optimization, found.replicas, found.micro_batches

    assert plan(8192, 32) == plan(128, 32)
    assert plan(8192, 8192)[:3] == plan(128, 32)[:3]


def test_fine_tuning_has_the_dropout_of_the_models_family():
    def dropouts(model, **settings):
        found = planned(100, model, **settings).model
        return found.hidden_dropout_prob, found.attention_probs_dropout_prob

    modern = ModernBert.of(vars(BASE))
    assert (dropouts(BASE), dropouts(modern)) == ((0.1, 0.1), (0, 0))
    assert dropouts(modern, hidden_dropout_prob=0.1) == (0.1, 0)


def test_the_warmup_of_fine_tuning_fits_the_budget_that_ends_first():
    by_minutes = fine_tuning(10**6, max_minutes=1, train_batch_size=32)  # some 120 steps
    assert 1 <= by_minutes.optimization.num_warmup_steps <= 10
    by_epochs = fine_tuning(3200, num_train_steps=10**5, num_train_epochs=3)
    assert by_epochs.optimization.num_warmup_steps == 0.06 * 300


@pytest.mark.parametrize(
    "budget", [{}, {"num_train_epochs": 3}, {"num_train_steps": 50}, {"max_minutes": 600}]
)
def test_in_fine_tuning_a_budget_is_only_a_budget(budget):
    config = fine_tuning(1000, **budget)
    assert open_settings(config) == ["eval_batch_size", "max_eval_sequences"]  # the runner's to say
    assert config.finetuning.self_training is None  # the scores will decide
    assert config.training.train_batch_size == 16  # as for any small file
    assert config.given() == budget


@pytest.mark.parametrize(
    ("settings", "preset"),
    [
        ({}, "auto"),
        ({"max_minutes": 600}, "auto"),
        ({"num_train_steps": 100}, "tiny"),
        ({"num_train_epochs": 3, "max_minutes": 600}, "tiny"),
        ({"hidden_size": 64}, "tiny"),
        ({"preset": "auto", "num_train_steps": 100}, "auto"),
    ],
)
def test_the_preset_is_auto_unless_a_size_or_a_length_is_given(settings, preset):
    assert with_sizes(Config(**settings), Facts()).model.preset == preset


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"max_seq_length": 200}, 128),
        ({"max_seq_length": 512, "recipe": "classic"}, 256),
        ({"max_seq_length": 8192, "architecture": "modernbert", "objective": "mlm"}, 8),
    ],
)
def test_a_default_batch_of_long_rows_divides_well_and_has_a_row_for_each_gpu(settings, size):
    gpus = Hardware(3e13, devices=8, gpu_bytes=7e10, activation_bytes=2)
    assert resolved(10**11, gpus, preset="base", **settings).step.batch_size == size
