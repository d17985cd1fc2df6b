import dataclasses
import math
import re

import numpy as np
import pytest
import tensorflow as tf
import torch

from bertpre.errors import UserError
from bertpre.models.tensorflow_ops import Parameter
from bertpre.train.optimizers import Updater, freezing, make_optimizer, training_first
from tests.helpers import assert_same_weights, resolved

MATRIX, BIAS = "weight", "bias"
RNG = np.random.default_rng(0)
START = {MATRIX: RNG.normal(size=(6, 4)), BIAS: RNG.normal(size=4)}
GRADIENTS = [{name: RNG.normal(size=x.shape) for name, x in START.items()} for _ in range(3)]


def optimization(optimizer="adamw", num_warmup_steps=0, **settings):
    """With no arguments from a recipe."""
    config = resolved(optimizer=optimizer, num_warmup_steps=num_warmup_steps, **settings).config
    arguments = settings.get("optimizer_args", {})
    return dataclasses.replace(config.optimization, optimizer_args=arguments)


def parameters(arrays):
    roles = {1: "vectors", 2: "matrices"}
    return {k: Parameter(tf.Variable(np.float32(x)), roles[x.ndim]) for k, x in arrays.items()}


def updated(gradients=GRADIENTS, precision="float32", **settings):
    updater = Updater(parameters(START), optimization(weight_decay=0.1, **settings), precision)
    for gradient in gradients:
        updater.apply(
            {name: tf.constant(x, tf.float32) for name, x in gradient.items()}, tf.constant(0.1)
        )
    return {name: variable.numpy() for name, variable in updater.variables.items()}, updater


@pytest.mark.parametrize(
    ("name", "theirs", "decay"),
    [
        ("adamw", torch.optim.AdamW, 0.1),
        ("adam", torch.optim.Adam, 0),
        ("keras.optimizers:AdamW", torch.optim.AdamW, 0.1),
    ],
)
def test_adam_clips_globally_and_decays_no_bias_as_in_pytorch(name, theirs, decay):
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in START.items()}
    groups = [
        {"params": [weights[MATRIX]], "weight_decay": decay},
        {"params": [weights[BIAS]], "weight_decay": 0},
    ]
    optimizer = theirs(groups, lr=0.1, eps=1e-12)
    for gradient in GRADIENTS:
        for key, weight in weights.items():
            weight.grad = torch.tensor(gradient[key])
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
    for key, found in updated(optimizer=name, optimizer_args={"epsilon": 1e-12})[0].items():
        np.testing.assert_allclose(found, weights[key].detach(), atol=1e-4)


@pytest.mark.parametrize("at_right_angles", [False, True])
def test_adamp_follows_its_paper(at_right_angles):
    weight, mean, square, gradients = START[MATRIX].copy(), 0, 0, []
    for step, gradient in enumerate((x[MATRIX] for x in GRADIENTS), 1):
        unit = weight / np.linalg.norm(weight, axis=0)
        gradient = (
            gradient
            - at_right_angles * unit * (unit * gradient).sum(axis=0)
            + (not at_right_angles) * weight
        )
        gradients.append({MATRIX: gradient, BIAS: np.ones(4)})
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        update = mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        update -= at_right_angles * unit * (unit * update).sum(axis=0)
        weight = weight * (1 - 0.1 * 0.1 * (0.1 if at_right_angles else 1)) - 0.1 * update
    found = updated(gradients, optimizer="adamp", max_grad_norm=0)[0]
    np.testing.assert_allclose(found[MATRIX], weight, atol=1e-4)


def test_muon_moves_a_matrix_along_its_orthogonalized_gradient_and_a_bias_by_adam():
    found = updated(GRADIENTS[:1], optimizer="muon", optimizer_args={"ns_steps": 5})[0]
    change = (START[MATRIX] * (1 - 0.1 * 0.1) - found[MATRIX]) / (0.1 * 0.2 * math.sqrt(6))
    left, _, right = np.linalg.svd(GRADIENTS[0][MATRIX], full_matrices=False)
    np.testing.assert_allclose(left.T @ change @ right.T, np.eye(4), atol=0.35)
    np.testing.assert_allclose(
        START[BIAS] - found[BIAS], 0.1 * np.sign(GRADIENTS[0][BIAS]), atol=1e-4
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.06)])
@pytest.mark.usefixtures("compiled")
def test_muon_on_stacked_matrices_is_that_of_keras_on_each(precision, tolerance):
    shapes = {"a": (6, 4), "b": (6, 4), "wide": (4, 6), "square": (4, 4), BIAS: (4,)}
    start = {name: RNG.normal(size=shape) for name, shape in shapes.items()}
    settings = {"exclude_embeddings": False, "momentum": 0.9, "ns_steps": 3}
    ours, theirs = (
        Updater(parameters(start), optimization(name, optimizer_args=settings), precision)
        for name in ("muon", "keras.optimizers:Muon")
    )
    ours.on_host = False  # a branch would stand twice in the compiler's text
    for _ in range(2):
        gradients = {k: tf.constant(RNG.normal(size=x), tf.float32) for k, x in shapes.items()}
        for updater in (ours, theirs):
            updater.apply(gradients, tf.constant(1.0))
    assert_same_weights(ours.get_state(), theirs.get_state(), 1e-6)
    assert_same_weights(ours.variables, theirs.variables, tolerance)
    text = ours.apply.experimental_get_compiler_ir(gradients, tf.constant(1.0))(stage="stablehlo")
    products = re.findall(r"stablehlo\.dot.*x(\w+)>\) ->", text)
    assert products == ["f32" if precision == "float32" else "bf16"] * 3 * 3 * 3  # shapes, steps


@pytest.mark.parametrize("name", ["lamb", "sgd", "RMSprop", "lion"])
def test_other_optimizers_step_against_the_gradient(name):
    found = updated(GRADIENTS[:1], optimizer=name)[0]
    assert (np.sign(START[BIAS] - found[BIAS]) == np.sign(GRADIENTS[0][BIAS])).all()


def test_the_loss_scale_halves_on_overflow_and_is_divided_out():
    overflow = {name: x * np.inf for name, x in GRADIENTS[0].items()}
    scaled = {name: x * 2**14 for name, x in GRADIENTS[0].items()}
    found, updater = updated(
        [overflow, scaled], precision="float16", optimizer="sgd", max_grad_norm=0
    )
    assert updater.get_state()["loss_scale"] == 2**14
    np.testing.assert_allclose(found[BIAS], START[BIAS] - 0.1 * GRADIENTS[0][BIAS], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamww"}, "Did you mean adamw?"),
        ({"optimizer": "adamw", "optimizer_args": {"beta1": 0.5}}, "Did you mean beta_1?"),
        ({"optimizer": "nowhere:Thing"}, "cannot be imported"),
        ({"optimizer": "os:getcwd"}, "not a subclass"),
        ({"optimizer_args": {"global_clipnorm": 1}}, "--max_grad_norm"),
    ],
)
def test_a_wrong_name_gets_the_nearest(settings, message):
    with pytest.raises(UserError, match=message):
        make_optimizer(optimization(**settings), "matrices", lambda: 1.0)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_frozen_units_stay_as_they_are_while_the_rest_move(name):
    config = optimization(optimizer=name, weight_decay=0)
    updater = Updater(parameters(START), config, "float32", freezing({MATRIX: [1], BIAS: [-1]}, 1))
    updater.apply(
        {k: tf.constant(x, tf.float32) for k, x in GRADIENTS[0].items()}, tf.constant(0.1)
    )
    moved = {
        key: np.abs(variable - START[key]) > 1e-6 for key, variable in updater.variables.items()
    }
    assert moved[MATRIX].any(axis=0).tolist() == [True, False, True, True]
    assert moved[BIAS].tolist() == [True, True, True, False]


def test_weights_that_train_first_move_alone_until_their_steps_are_over():
    config = optimization(weight_decay=0)
    updater = Updater(parameters(START), config, "float32", training_first([BIAS], 2))
    moved = []
    for gradient in GRADIENTS:
        updater.apply({k: np.float32(x) for k, x in gradient.items()}, tf.constant(0.1))
        moved.append({k for k, x in updater.variables.items() if not np.allclose(x, START[k])})
    assert moved == [{BIAS}, {BIAS}, {BIAS, MATRIX}]
