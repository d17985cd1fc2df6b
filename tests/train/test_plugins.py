import pytest
from keras.optimizers import schedules

from bertpre.config import OptimizerConfig
from bertpre.errors import UserError
from bertpre.train.plugins import Schedule, make_callbacks


def schedule(name, warmup=0, **arguments):
    settings = {"learning_rate": 2, "num_warmup_steps": warmup}
    return Schedule(OptimizerConfig(schedule=name, schedule_args=arguments, **settings))


@pytest.mark.parametrize(
    ("name", "arguments", "theirs"),
    [
        ("linear", {}, schedules.PolynomialDecay(2.0, 97, 0.0)),
        ("linear", {"final_fraction": 0.1}, schedules.PolynomialDecay(2.0, 97, 0.2)),
        (
            "wsd",
            {"decay_fraction": 0.25, "final_fraction": 0.1},
            lambda step: schedules.PolynomialDecay(2.0, 24.25, 0.2)(max(0.0, step - 72.75)),
        ),
        ("cosine", {}, schedules.CosineDecay(2.0, 97)),
        ("cosine", {"final_fraction": 0.1}, schedules.CosineDecay(2.0, 97, alpha=0.1)),
        ("cosine_restarts", {}, schedules.CosineDecayRestarts(2.0, 97 / 3, t_mul=1.0)),
        (
            "cosine_restarts",
            {"cycles": 2, "final_fraction": 0.1},
            schedules.CosineDecayRestarts(2.0, 97 / 2, t_mul=1.0, alpha=0.1),
        ),
        ("exponential", {}, schedules.ExponentialDecay(2.0, 97, 0.01)),
        ("step", {}, schedules.ExponentialDecay(2.0, 97 / 3, 0.1, staircase=True)),
        (
            "step",
            {"drops": 4, "factor": 0.5},
            schedules.ExponentialDecay(2.0, 97 / 5, 0.5, staircase=True),
        ),
        ("constant", {}, lambda step: 2.0),
        ("plateau", {}, lambda step: 2.0),
        (
            "manual",
            {"80": 0.2, "50": 1.0},
            schedules.PiecewiseConstantDecay([39, 69], [2.0, 1.0, 0.2]),
        ),
    ],
)
def test_each_schedule_warms_up_and_then_is_that_of_keras(name, arguments, theirs):
    """Of 107 steps, 10 are for the warm-up."""
    ours = schedule(name, 10, **arguments)
    expected = [0.2 * (step + 1) for step in range(10)] + [float(theirs(x)) for x in range(97)]
    found = [ours.learning_rate(step, step / 107) for step in range(107)]
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_plateau_schedule_alone_reduces_the_rate_after_each_patient_wait():
    plateau, constant = schedule("plateau", factor=0.1), schedule("constant")
    assert [plateau.reduction_after(waited) for waited in range(5)] == [1, 1, 0.1, 1, 0.1]
    assert plateau.learning_rate(5, 0.5, reduction=0.01) == pytest.approx(0.02)
    assert (constant.reduction_after(2), constant.learning_rate(5, 0.5, reduction=0.01)) == (1, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("linear", {"final_fraction": 2}, "final_fraction=2 must be from 0 to 1"),
        ("plateau", {"patience": 0}, "patience=0 must be from 1"),
        ("manual", {}, "like 500:1e-4"),
        ("manual", {"soon": 0.1}, "like 500:1e-4"),
    ],
)
def test_a_schedules_wrong_arguments_are_explained(name, arguments, message):
    with pytest.raises(UserError, match=message):
        schedule(name, **arguments)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("early_stopping(2)", r"as in early_stopping\(patience=2\)"),
        ("early_stopping(patience=0)", "a whole number from 1"),
        ("early_stopping(patients=2)", "Did you mean patience?"),
        ("collections:Counter", "has none of the methods"),
    ],
)
def test_a_wrong_callback_is_explained(spec, message):
    with pytest.raises(UserError, match=message):
        make_callbacks([spec])
