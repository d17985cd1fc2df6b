import json
import math
from types import SimpleNamespace

import pytest

from bertpre.config import PRESETS, Config, FinetuneConfig
from bertpre.config.hardware import Hardware
from bertpre.config.resolve import Facts
from bertpre.config.schema import settings_of
from bertpre.errors import UserError
from tests.helpers import resolved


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
    model = resolve(asked, Facts()).model
    assert (model.hidden_size, model.num_hidden_layers, model.intermediate_size) == (32, 5, 1024)


def test_base_has_the_published_number_of_parameters():
    assert BertConfig(30522, 768, 12, 12, 3072, 512).parameters == 110_106_428


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for inner in value for leaf in leaves(inner)]
    return [value]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_resolves_with_no_value_left_open(preset):
    config = resolved(preset=preset)
    assert None not in leaves(tuple(vars(config).values())) + list(vars(config.model).values())
    assert 1 <= config.training.budget.epochs <= 40
    assert config.training.budget.minutes == math.inf


def test_a_config_knows_what_was_given_even_at_its_default():
    config = Config().replace(preset="tiny", learning_rate=0.1).replace(learning_rate=None)
    assert config.given() == resolve(config, Facts()).settings.given() == {"preset": "tiny"}
    assert Config(model=config.replace(hidden_size=8).model).given() == {"hidden_size": 8}


def test_dropout_follows_the_number_of_epochs():
    assert resolved(num_train_epochs=1).model.hidden_dropout_prob == 0
    assert resolved(num_train_epochs=40).model.hidden_dropout_prob > 0
    assert resolved(tokens=10**4, max_minutes=5).model.hidden_dropout_prob > 0


def test_the_classic_recipe_is_the_papers():
    values = resolved(recipe="classic", preset="base", num_train_steps=10**6).settings.as_dict()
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


def warmup_of_fine_tuning(rows, **settings):
    model = BertConfig(30522, 768, 12, 12, 3072, 512)
    base = SimpleNamespace(config=model, embedding_length=512, sentence_options={})
    facts = Facts(base, data=Data(30522, 32 * rows, rows, 32), hardware=Hardware(1e12))
    return resolve(FinetuneConfig().replace(**settings), facts).optimization.num_warmup_steps


def test_the_warmup_of_fine_tuning_fits_the_budget_that_ends_first():
    assert (
        1 <= warmup_of_fine_tuning(10**6, max_minutes=1, train_batch_size=32) <= 10
    )  # of some 120 steps
    assert warmup_of_fine_tuning(3200, num_train_steps=10**5, num_train_epochs=3) == 0.06 * 300
