"""What a run has logged so far, read from its folder."""

import dataclasses
from typing import Any

from bertpre.config import Config, FinetuneConfig
from bertpre.dataset.store import Store, open_store
from bertpre.errors import UserError
from bertpre.run import Run
from bertpre.run.checkpoints import FinetuningManifest, State, TaskSpec
from bertpre.run.metrics import ON_TRAINING_DATA, Record, read_records
from bertpre.run.mixture import weighted_mean
from bertpre.tasks import make_task
from bertpre.tasks.base import Task


@dataclasses.dataclass(frozen=True)
class History:
    name: str
    config: Config | FinetuneConfig
    train: list[Record]
    heldout: list[Record]
    best_step: int = 0
    stopped_early: bool = False
    tested_on: object = None  # equal for runs whose held-out metrics can be compared
    spec: TaskSpec | None = None  # of a fine-tuning run, from its first checkpoint on
    results: dict[str, Any] = dataclasses.field(default_factory=dict)  # once it is finished
    student: "History | None" = None
    seconds_of_budget: float = 0.0  # at its newest checkpoint

    @property
    def is_finetuning(self) -> bool:
        return isinstance(self.config, FinetuneConfig)

    @property
    def has_heldout(self) -> bool:
        """Otherwise its evaluations are of training data."""
        return not any(record.get(ON_TRAINING_DATA) for record in self.heldout[-1:])

    @property
    def distils(self) -> bool:
        return self.config.as_dict().get("objective") == "distillation"

    @property
    def sources(self) -> dict[str, Record]:
        """Those of the last evaluation, by name. Empty without --input_weights."""
        last = self.heldout[-1].get("by_source", []) if self.heldout else []
        return dict(zip(self.config.as_dict().get("input_file", ()), last, strict=False))

    @property
    def latest(self) -> Record:
        start = {"step": 0, "tokens": 0, "seconds": 0.0, "epoch": 0.0}
        return max([start, *self.heldout, *self.train], key=lambda record: record["step"])

    @property
    def best(self) -> Record:
        """Of a fine-tuning run: the evaluation whose step is exported. Empty if there is none."""
        trained = [record for record in self.heldout if record["step"]] or self.heldout
        chosen = [record for record in trained if record["step"] == self.best_step] or trained
        return max(chosen, key=self.score, default={})

    @property
    def final(self) -> Record:
        """The held-out metrics of the model that is, or would now be, exported.

        Only results.json has them with the fitted thresholds, so it goes before the best step.
        """
        return self.results or self.best

    @property
    def done(self) -> float:
        """The fraction of the budget that is spent."""
        step, seconds = self.latest["step"], max(self.latest["seconds"], self.seconds_of_budget)
        if self.stopped_early or self.results or not step:
            return float(self.stopped_early or bool(self.results))
        return min(1.0, self.config.training.budget.spent(step, seconds, self._steps_in_epoch))

    @property
    def ran_out_of_time(self) -> bool:
        """Whether --max_minutes ended the run, and not its steps, its epochs or a callback."""
        if not self.config.training.max_minutes or self.stopped_early or self.done < 1:
            return False
        if not self.latest["step"]:  # its first model was not trained
            return False
        last_step = self.config.training.budget.last_step(self._steps_in_epoch)
        return self.latest["step"] < last_step

    @property
    def _steps_in_epoch(self) -> float:
        return self.latest["step"] / self.latest["epoch"] - 1e-9  # less, against rounding

    @property
    def task(self) -> Task | None:
        """None in pretraining."""
        if isinstance(self.config, FinetuneConfig) and (asked := self.config.finetuning).task:
            return make_task(self.spec or TaskSpec(asked.task, []), asked)
        return None

    @property
    def loss_name(self) -> str:
        return "loss" if self.is_finetuning else "distillation_loss" if self.distils else "mlm_loss"

    @property
    def score_name(self) -> str:
        """The held-out metric that a reader cares most for."""
        return self.task.headline if self.task else self.loss_name

    def score(self, record: Record) -> float:
        """That metric in a record. An undefined one, such as a constant's correlation, is 0."""
        return float(record.get(self.score_name) or 0)

    @property
    def constant_name(self) -> str:
        return self.task.constant_name if self.task else "unigram baseline"

    @property
    def constant_score(self) -> float | None:
        """The score of a model that knows the frequencies of tokens or labels, and no more."""
        if not self.heldout or self.distils:
            return None
        last = self.heldout[-1] | self.results  # the final scores may be of more rows
        return self.task.constant_score(last) if self.task else last["frequency_loss"]


def _masked_tokens(store: Store | None, config: Config, evaluation: Record) -> object:
    """What decides them. Without a held-out store, their unigram baseline stands for them."""
    if not store or not len(store.heldout.tokens):
        return evaluation.get("frequency_loss")
    hashes = store.record["files"]
    text = tuple(hashes[name] for name in sorted(hashes) if name.startswith("heldout"))
    examples = config.examples
    weights = () if config.corpus.eval_file else config.corpus.shares
    most = config.training.max_eval_sequences
    return text, examples.objective, examples.max_seq_length, most, weights


def _with_last_weights(heldout: list[Record]) -> None:
    """So that a change of --input_weights does not look like a rise or a fall of the loss."""
    weights = [source["weight"] for source in heldout[-1].get("by_source", [])]
    for record in heldout if weights else ():
        if [source["weight"] for source in record.get("by_source", [])] not in ([], weights):
            mean = weighted_mean(record["by_source"], weights)
            record |= {name: x for name, x in mean.items() if name.endswith("loss") and x}


def read_history(run: Run) -> History:
    if not (kind := run.kind):
        raise UserError(f"{run} is not a run. Name the --output_dir that you trained in.")
    newest, records = run.checkpoints.newest_record(), read_records(run.metrics)
    train, heldout = ([x for x in records if x["split"] == split] for split in ("train", "eval"))
    config = kind(**kind.read_settings(run.config))
    tested_on: object = None
    spec = None
    if newest and isinstance(newest.manifest, FinetuningManifest):
        tables, spec = newest.manifest.tables, newest.manifest.task_head
        tested_on = tables.get("eval_file", tables["train_file"])
    elif heldout and isinstance(config, Config):
        store = open_store(run.data, check=()) if run.data.exists() else None
        tested_on = _masked_tokens(store, config, heldout[-1])
        if not config.corpus.eval_file:
            _with_last_weights(heldout)
        if store and not len(store.heldout.tokens):
            heldout[-1][ON_TRAINING_DATA] = True
    name, state = run.path.resolve().name, newest.state if newest else State()
    student = read_history(run.student) if run.student.checkpoints.steps() else None
    return History(
        name, config, train, heldout, state.best_step, state.stopped_early, tested_on, spec,
        run.current_results() if spec else {}, student, state.seconds_of_budget,
    )  # fmt: skip
