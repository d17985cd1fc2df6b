"""Settings: what the user asks for, and how it is resolved into what a run does."""

from bertpre.config.bert import BertConfig
from bertpre.config.config import BUDGETS, Config, FinetuneConfig
from bertpre.config.sections import CorpusConfig, DeviceConfig, ReadingConfig

__all__ = [
    "BUDGETS",
    "BertConfig",
    "Config",
    "CorpusConfig",
    "DeviceConfig",
    "FinetuneConfig",
    "ReadingConfig",
]
