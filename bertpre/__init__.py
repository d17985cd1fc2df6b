"""Pretrain BERT on your own text.

The names here are the whole public API. Submodules are internal, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from bertpre.api import fine_tune, load, pretrain
    from bertpre.config import Config, FinetuneConfig
    from bertpre.errors import Stopped, TrainingError, UserError
    from bertpre.inference import Guess, Model
    from bertpre.run.folder import Result
    from bertpre.training.callbacks import Event

# Imported on first use, so that `import bertpre` does not wait for TensorFlow.
_HOMES = {
    "Config": "config",
    "Event": "training.callbacks",
    "FinetuneConfig": "config",
    "Guess": "inference",
    "Model": "inference",
    "Result": "run.folder",
    "Stopped": "errors",
    "TrainingError": "errors",
    "UserError": "errors",
    "fine_tune": "api",
    "load": "api",
    "pretrain": "api",
}
__all__ = [
    "Config",
    "Event",
    "FinetuneConfig",
    "Guess",
    "Model",
    "Result",
    "Stopped",
    "TrainingError",
    "UserError",
    "fine_tune",
    "load",
    "pretrain",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertpre' has no attribute {name!r}")
    if _HOMES[name] in ("api", "inference"):  # these load TensorFlow
        importlib.import_module("bertpre.cli.notebook").set_up()
    return getattr(importlib.import_module(f"bertpre.{_HOMES[name]}"), name)
