"""What a checkpoint or an export was made from. The fields are the keys of their JSON."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from bertpre import storage
from bertpre.config import BertConfig
from bertpre.errors import UserError

EXPORT_VERSION = 2
OUTCOME_VERSION = 1
EXPORT_MANIFEST = "bertpre.json"


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What a fine-tuned model predicts, and from what."""

    task: str
    labels: list[str]
    head: str = "linear"
    text_columns: list[str] = dataclasses.field(default_factory=list)
    label_columns: list[str] = dataclasses.field(default_factory=list)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the task's own, as JSON


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a fine-tuning run decided after its first stage."""

    first_sha256: str  # of that stage's last weights; if it trains on, this no longer holds
    self_trains: bool
    is_student: bool = False  # which stage's best step is the model
    weights_sha256: str = ""  # of that step, once the run is finished
    temperature: float = 1.0
    thresholds: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        fix = "Delete it, and run `bertpre finetune` again."
        try:
            return cls(**storage.read_record(path, OUTCOME_VERSION, fix))
        except TypeError:
            raise UserError(f"{path} lacks some of its keys. {fix}") from None

    def write(self, path: Path) -> None:
        storage.write_record(path, OUTCOME_VERSION, dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    settings: dict[str, Any]
    model: BertConfig  # stored as `shape`
    max_length: int  # the longest sequence that it has been trained on
    vocabulary: str  # the hash of tokenizer.json
    dropout_by_sequence: bool = True  # in version 1, the masks are keyed by micro-batch
    precision: str = ""  # that it was last trained in; version 1 does not say

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {"shape": fields.pop("model"), **fields}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Manifest":
        fields = {"dropout_by_sequence": False, **stored}
        fields["model"] = BertConfig(**fields.pop("shape"))
        if "task_head" not in fields:
            return PretrainingManifest(**fields)
        fields["task_head"] = TaskSpec(**fields["task_head"])
        return FinetuningManifest(**fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingManifest(Manifest):
    text: dict[str, Any]  # the corpus's fingerprint
    store: dict[str, str]  # the hash of each file
    teacher: str = ""  # in a run that distils, the hash of the teacher's weights
    # The pooling, normalization and length of an embedding model, which distillation keeps.
    sentence_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    sentence_length: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinetuningManifest(Manifest):
    tables: dict[str, str]  # the hash of each, by its flag
    task_head: TaskSpec
    used_rows_only: bool = False  # otherwise the optimizer has state for every token's embedding
    target_scale: tuple[float, float] = (0.0, 1.0)  # the mean and deviation taken out of targets


@dataclasses.dataclass(frozen=True)
class ExportManifest:
    """An export of examples has no model, and so keeps the defaults."""

    format: str
    objective: str = "mlm_nsp"
    task_head: TaskSpec | None = None
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    heldout: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights_sha256: str = ""  # of the checkpoint's weights
    run_step: int = 0  # how far the run had come when it was exported
    started_from: str = ""
    temperature: float = 1.0  # that is folded into its head
    files: dict[str, str] = dataclasses.field(default_factory=dict)  # the hash of each

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder that bertpre did not export."""
        if not (folder / EXPORT_MANIFEST).exists():
            return None
        fix = f"Move {folder} away, and export the model again."
        record = storage.read_record(folder / EXPORT_MANIFEST, EXPORT_VERSION, fix)
        fields = {x.name: record[x.name] for x in dataclasses.fields(cls) if x.name in record}
        try:
            if fields.get("task_head"):
                fields["task_head"] = TaskSpec(**fields["task_head"])
            return cls(**fields)
        except TypeError:
            raise UserError(f"{folder / EXPORT_MANIFEST} lacks some of its keys. {fix}") from None
