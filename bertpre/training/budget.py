"""How much of a run is done."""

import math
from typing import NamedTuple, Self

from bertpre.config import TrainingConfig


class Budget(NamedTuple):
    """Whichever ends first counts. One that was not set is infinite."""

    steps: float
    seconds: float

    @classmethod
    def of(cls, config: TrainingConfig, steps_in_epoch: float) -> Self:
        steps = config.num_train_steps or math.inf
        if config.num_train_epochs:
            steps = min(steps, math.ceil(config.num_train_epochs * steps_in_epoch))
        return cls(steps, 60 * (config.max_minutes or math.inf))

    def done(self, step: int, seconds: float) -> float:
        return max(step / self.steps, seconds / self.seconds)

    def __str__(self) -> str:
        limits = [
            (self.steps, f"{self.steps:,.0f} steps"),
            (self.seconds, f"{self.seconds / 60:g} minutes"),
        ]
        return " or ".join(words for limit, words in limits if math.isfinite(limit))
