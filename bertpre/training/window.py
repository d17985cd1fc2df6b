"""Sums up the steps since the last training record."""

import math
from typing import Any

from bertpre.training.checkpoints import State
from bertpre.training.step import StepResult


class Window:
    def __init__(self, state: State) -> None:
        self._state = state
        self._started = state.seconds
        self.results: list[StepResult] = []

    def close(self) -> dict[str, Any]:
        """Counts the steps into the run's state, returns their means, and starts afresh."""
        state, tokens, applied, norms = self._state, 0, [], []
        for result in self.results:
            tokens += int(result.counts["tokens"])
            if math.isfinite(norm := float(result.gradient_norm)):
                applied.append(result)
                norms.append(norm)
                state.skipped_in_a_row = 0
            else:
                state.skipped_steps += 1
                state.skipped_in_a_row += float(result.loss_scale) <= 1  # or a lower scale may do
        means: dict[str, Any] = {}
        for name in self.results[0].sums:
            count = sum(float(result.counts[name]) for result in applied)
            means[name] = sum(float(x.sums[name]) for x in applied) / count if count else None
        state.tokens += tokens
        seconds, self._started, self.results = state.seconds - self._started, state.seconds, []
        return means | {
            "learning_rate": state.learning_rate,
            "gradient_norm": sum(norms) / len(norms) if norms else None,
            "tokens_per_second": tokens / seconds if seconds else None,
            "skipped_steps": state.skipped_steps,
            "skipped_in_a_row": state.skipped_in_a_row,
        }
