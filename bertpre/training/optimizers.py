"""Optimizers by name, and which weights each one moves at what share of the learning rate."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from bertpre.config import OptimizerConfig
from bertpre.errors import UserError
from bertpre.training import plugins
from bertpre.training.adamp import AdamP

OPTIMIZERS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
} | {"adamp": AdamP}

_DEFAULT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.9},
    "muon": {"exclude_embeddings": False, "momentum": 0.9, "ns_steps": 3},
}
_BESIDE_MUON = {"beta_1": 0.8, "beta_2": 0.98, "epsilon": 1e-8}
# The loop does these itself, for all replicas and groups together.
_OWN_FLAGS = {
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
    "global_clipnorm": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "loss_scale_factor": "precision",
}


class Group(NamedTuple):
    optimizer: keras.optimizers.Optimizer
    names: list[str]


def _role(name: str, variable: Any) -> str:
    if len(variable.shape) == 1:
        return "vectors"
    if "embeddings" in name:
        return "embeddings"
    return "matrices" if ".encoder." in name or ".transform." in name else "heads"


def make_optimizer(
    config: OptimizerConfig, role: str, rate: Callable[[], Any]
) -> keras.optimizers.Optimizer:
    name, given = config.optimizer or "adamw", config.optimizer_args
    if taken := next((key for key in given if key in _OWN_FLAGS), None):
        raise UserError(f"--optimizer_args: set {taken} with --{_OWN_FLAGS[taken]} instead.")
    kind = plugins.find(name, OPTIMIZERS, "optimizer")
    if not (isinstance(kind, type) and issubclass(kind, keras.optimizers.Optimizer)):
        raise UserError(f"--optimizer={name} is not a subclass of keras.optimizers.Optimizer.")
    arguments = _DEFAULT_ARGUMENTS.get(name.lower(), {}) | given
    if kind is keras.optimizers.Muon and role != "matrices":
        kind, arguments = keras.optimizers.AdamW, _BESIDE_MUON
    decays = role != "vectors" and name.lower() != "adam"
    shares = {"embeddings": config.embedding_rate_share, "heads": config.head_rate_share}
    share = shares.get(role) or 1.0
    arguments = arguments | {
        "learning_rate": lambda: share * rate(),
        "weight_decay": config.weight_decay if decays else 0.0,
    }
    return plugins.make(kind, arguments, "optimizer_args")


def make_groups(
    config: OptimizerConfig, variables: Mapping[str, Any], rate: Callable[[], Any]
) -> dict[str, Group]:
    """One built optimizer for each role that a weight can have."""
    groups: dict[str, Group] = {}
    for name, variable in variables.items():
        role = _role(name, variable)
        if role not in groups:
            groups[role] = Group(make_optimizer(config, role, rate), [])
        groups[role].names.append(name)
    for optimizer, names in groups.values():
        optimizer.build([variables[name] for name in names])
    return groups
