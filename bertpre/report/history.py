"""What a run has logged so far, read from its folder."""

import dataclasses
from typing import Any

from bertpre.config import Config, FinetuneConfig
from bertpre.dataset.store import open_store
from bertpre.errors import UserError
from bertpre.finetune.scores import constant_guess, deciding_score
from bertpre.run_folder import RunFolder
from bertpre.training.budget import Budget
from bertpre.training.checkpoints import Checkpoints
from bertpre.training.records import Record, read_records


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    config: Config | FinetuneConfig
    train: list[Record]
    heldout: list[Record]
    best_step: int = 0
    stopped_early: bool = False
    tested_on: object = None  # equal for runs whose held-out figures can be compared

    @property
    def is_finetuning(self) -> bool:
        return isinstance(self.config, FinetuneConfig)

    @property
    def latest(self) -> Record:
        start = {"step": 0, "tokens": 0, "seconds": 0.0, "epoch": 0.0}
        return max([start, *self.heldout, *self.train], key=lambda record: record["step"])

    @property
    def best(self) -> Record:
        """Of a fine-tuning run: the evaluation whose step is exported. Empty if there is none."""
        trained = [record for record in self.heldout if record["step"]] or self.heldout
        chosen = [record for record in trained if record["step"] == self.best_step] or trained
        return max(chosen, key=lambda record: record.get(self.score_name) or 0, default={})

    @property
    def done(self) -> float:
        """The share of the budget that is spent."""
        step, seconds, epoch = (self.latest[name] for name in ("step", "seconds", "epoch"))
        if self.stopped_early or not step:
            return float(self.stopped_early)
        budget = Budget.of(self.config.training, step / epoch - 1e-9)  # less, against rounding
        return min(1.0, budget.done(step, seconds))

    @property
    def task(self) -> str | None:
        return self.config.as_dict().get("task")

    @property
    def score_name(self) -> str:
        """The held-out figure that a reader cares most for."""
        if not isinstance(self.config, FinetuneConfig):
            return "mlm_loss"
        name = deciding_score(self.task or "", bool(self.config.finetuning.class_weights))
        return "pearson" if name == "mse" else name  # which needs no knowledge of the units

    @property
    def chance_score(self) -> float | None:
        """That figure for a model that knows the frequencies of tokens or labels, and no more."""
        if not self.heldout:
            return None
        last = self.heldout[-1]
        if "per_class" in last:
            return constant_guess(last, self.score_name)
        return float(last.get("frequency_loss", 0.0))


def _masked_tokens(run: RunFolder, config: Config, evaluation: Record) -> object:
    """What decides them. Without a held-out store, their frequency loss stands for them."""
    store = open_store(run.data, check=()) if run.data.exists() else None
    if not store or not len(store.heldout.tokens):
        return evaluation["frequency_loss"]
    hashes = store.record["files"]
    text = tuple(hashes[name] for name in sorted(hashes) if name.startswith("heldout"))
    examples = config.examples
    return text, examples.objective, examples.max_seq_length, config.training.max_eval_rows


def read_history(run: RunFolder) -> History:
    if not run.exists or not run.config.exists():
        raise UserError(f"{run} is not a run. Name the --output_dir that you trained in.")
    kind: Any = FinetuneConfig if run.is_finetuning else Config
    records, checkpoints = read_records(run.metrics), Checkpoints(run.checkpoints)
    state, tables = checkpoints.state(), checkpoints.made_from().get("tables", {})
    train, heldout = ([x for x in records if x["split"] == split] for split in ("train", "eval"))
    name, config = run.path.resolve().name, kind.load(run.config)
    tested_on = tables.get("eval_file", tables.get("train_file"))
    if heldout and not run.is_finetuning:
        tested_on = _masked_tokens(run, config, heldout[-1])
    return History(name, config, train, heldout, state.best_step, state.stopped_early, tested_on)
