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
    from bertpre.predict import Guess, Model
    from bertpre.run import Result
    from bertpre.train.plugins import Event

# Imported on first use, so that `import bertpre` is quick.
_HOMES = {
    "Config": "config",
    "Event": "train.plugins",
    "FinetuneConfig": "config",
    "Guess": "predict",
    "Model": "predict",
    "Result": "run",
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
    return getattr(importlib.import_module(f"bertpre.{_HOMES[name]}"), name)
