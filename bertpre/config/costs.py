"""What a run spends outside training, and so how much of --max_minutes is left for it."""

import dataclasses

LEAST_TRAINING = 0.1  # of the budget, even where the fixed work leaves less
MOST_PAUSED = 0.1  # of the budget, for the evaluations and checkpoints between steps
ONE_EVALUATION = 0.025  # of the budget, at most; a longer one reads a sample
_CHECKPOINTS_IN_AN_EXPORT = 1.5  # it reads one, and writes and checks the weights
_REPORT_SECONDS = 3.0  # with the exit


@dataclasses.dataclass
class Costs:
    """In seconds. Each is an estimate until the run has measured it."""

    compiling: float = 0.0  # one shape of batch
    evaluation: float = 0.0
    checkpoint: float = 0.0
    scoring: float = 0.0  # of a fine-tuned model, in evaluations

    @property
    def finishing(self) -> float:
        """From the last step to the exit."""
        saving = (1 + _CHECKPOINTS_IN_AN_EXPORT) * self.checkpoint
        return (1 + self.scoring) * self.evaluation + saving + _REPORT_SECONDS

    @property
    def fixed(self) -> float:
        """All that a run needs once its data is ready, beside its steps."""
        return self.compiling + self.evaluation + self.finishing

    def training_seconds(self, budget: float, gone: float) -> float:
        """Of a budget of so many seconds, of which some have gone into preparing."""
        pauses = min(MOST_PAUSED * budget, 9 * (self.evaluation + self.checkpoint))
        return max(LEAST_TRAINING * budget, budget - gone - self.fixed - pauses)
