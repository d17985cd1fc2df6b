"""What a run does. Every value is known, so no code after `resolve` fills in a default.

The fields have the names of their flags, whose help is in `sections.py`.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from bertpre.config.bert import BertConfig
from bertpre.config.config import BUDGETS, Config, FinetuneConfig
from bertpre.config.hardware import Workload
from bertpre.config.sections import CorpusConfig, ReadingConfig
from bertpre.storage import write_file


class Budget(NamedTuple):
    """Whichever ends first counts. One that was not set is infinite."""

    steps: float
    epochs: float
    minutes: float

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(*(settings[name] or math.inf for name in BUDGETS))

    def last_step(self, steps_in_epoch: float) -> float:
        if math.isinf(self.epochs):
            return self.steps
        return min(self.steps, math.ceil(self.epochs * steps_in_epoch))

    def spent(self, step: int, seconds: float, steps_in_epoch: float) -> float:
        """As a fraction."""
        return max(step / self.last_step(steps_in_epoch), seconds / (60 * self.minutes))


class Vocabulary(NamedTuple):
    vocab_size: int
    vocab_type: str = "unigram"
    do_lower_case: bool = False
    vocab_sample_characters: int = 0  # 0: in proportion to the size
    vocab_file: str = ""
    add_tokens: str = ""


class Examples(NamedTuple):
    objective: str
    max_seq_length: int
    masked_lm_prob: float
    max_predictions_per_seq: int
    do_whole_word_mask: bool = False
    nsp_loss_weight: float = 1.0
    short_seq_prob: float = 0.0
    pack: bool = True
    softmax_samples: int = 0


class Optimization(NamedTuple):
    optimizer: str
    optimizer_args: dict[str, Any]
    learning_rate: float
    embedding_lr_multiplier: float
    head_lr_multiplier: float
    weight_decay: float
    max_grad_norm: float
    schedule: str
    schedule_args: dict[str, Any]
    num_warmup_steps: int


class Training(NamedTuple):
    budget: Budget
    train_batch_size: int
    replicas: int
    gradient_accumulation_steps: int
    eval_batch_size: int
    max_eval_sequences: int
    random_seed: int
    log_steps: int
    keep_checkpoint_max: int
    callbacks: tuple[str, ...]
    eval_steps: int = 0  # 0: at each tenth of the budget
    save_checkpoints_steps: int = 0  # 0: at evaluations, and by the clock


class TaskSettings(NamedTuple):
    """Text that is empty was not given, and is for the tables to show."""

    head: str
    max_seq_length: int
    model: str = ""
    train_file: str = ""
    eval_file: str = ""
    label_column: str = ""
    task: str = ""
    loss: str = ""
    class_weights: str = ""
    windows: bool = False
    baseline: bool = False
    calibrate: bool = False
    self_training: str = "never"  # always, never, or auto: once the first model is scored
    unlabeled_file: tuple[str, ...] = ()
    teacher: str = ""


@dataclasses.dataclass(frozen=True)
class Resolved:
    settings: Config | FinetuneConfig  # what was asked and what was worked out, to be stored
    model: BertConfig
    optimization: Optimization
    training: Training
    step: Workload

    def save(self, path: Path) -> None:
        given = self.settings.given()
        derived = [name for name in self.settings.non_defaults() if name not in given]
        write_file(path, self.settings.to_toml(derived))


@dataclasses.dataclass(frozen=True)
class Pretraining(Resolved):
    corpus: CorpusConfig
    vocab: Vocabulary
    examples: Examples
    recipe: str
    word_matching: bool
    cooccurrence_init: bool
    init_checkpoint: str  # empty for a new model
    distils: bool  # then `examples` are those of masked LM alone, with the masks undone


@dataclasses.dataclass(frozen=True)
class Finetuning(Resolved):
    reading: ReadingConfig
    task: TaskSettings
