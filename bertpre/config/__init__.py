"""Settings: frozen dataclasses, presets, defaults and TOML."""

from bertpre.config.architecture import Architecture
from bertpre.config.config import BUDGETS, Config, FinetuneConfig
from bertpre.config.sections import (
    CorpusConfig,
    DeviceConfig,
    ExamplesConfig,
    ModelConfig,
    OptimizerConfig,
    ReadingConfig,
    TaskConfig,
    TrainingConfig,
    VocabConfig,
)

__all__ = [
    "BUDGETS",
    "Architecture",
    "Config",
    "CorpusConfig",
    "DeviceConfig",
    "ExamplesConfig",
    "FinetuneConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ReadingConfig",
    "TaskConfig",
    "TrainingConfig",
    "VocabConfig",
]
