"""The one handle on a trained model: its config and tokenizer at once, its weights on first use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

from bertpre.config import BertConfig
from bertpre.pretrained.bert import Weights, from_huggingface
from bertpre.pretrained.families import family_of
from bertpre.pretrained.family import Family
from bertpre.run.checkpoints import Checkpoint
from bertpre.run.folder import Run
from bertpre.run.manifests import FinetuningManifest, PretrainingManifest, TaskSpec
from bertpre.vocab.files import read_tokenizer
from bertpre.vocab.tokenizer import Tokenizer


@dataclasses.dataclass
class PretrainedModel:
    name: str
    config: BertConfig
    tokenizer: Tokenizer
    max_length: int  # that it was trained at
    read_weights: Callable[[], Weights]
    objective: str = "mlm_nsp"
    task: TaskSpec | None = None  # if bertpre fine-tuned it
    config_json: dict[str, Any] = dataclasses.field(default_factory=dict)  # if it has one
    sentence_options: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # as `sentence` reads
    sentence_length: int | None = None
    is_distilled: bool = False  # known for a run's checkpoint alone

    def __post_init__(self) -> None:
        if self.is_distilled or not self.config.has_nsp_head:
            self.objective = "mlm"
        if self.task and "pooling" in self.task.options:
            self.sentence_options = {k: self.task.options[k] for k in ("pooling", "normalize")}

    @property
    def embedding_length(self) -> int:
        """The longest text that its vectors are meant for."""
        return min(self.sentence_length or self.max_length, self.config.max_position_embeddings)

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @functools.cached_property
    def weights(self) -> Weights:
        return self.read_weights()

    def read_now(self) -> Self:
        """So that a damaged file is refused at once, and one that goes later is not missed."""
        _ = self.weights
        return self

    @classmethod
    def from_checkpoint(cls, run: Run, checkpoint: Checkpoint) -> Self:
        run.check_vocabulary(checkpoint)
        manifest, outcome = checkpoint.manifest, run.outcome_of(checkpoint)
        task = manifest.task_head if isinstance(manifest, FinetuningManifest) else None
        if task and outcome.thresholds:
            task = dataclasses.replace(
                task, options=task.options | {"thresholds": outcome.thresholds}
            )
        distilled = (
            manifest if isinstance(manifest, PretrainingManifest) and manifest.teacher else None
        )
        return cls(
            str(run),
            manifest.model,
            read_tokenizer(run.vocab),
            manifest.max_length,
            lambda: _in_the_labels_units(checkpoint, outcome.temperature),
            manifest.settings.get("objective", "mlm_nsp"),
            task,
            sentence_options=distilled.sentence_options if distilled else {},
            sentence_length=distilled.sentence_length if distilled else None,
            is_distilled=bool(distilled),
        )


def _in_the_labels_units(checkpoint: Checkpoint, temperature: float) -> Weights:
    """The scale of standardized targets, and the temperature, go into the head's last layer."""
    weights = from_huggingface(checkpoint.weights())
    if isinstance(checkpoint.manifest, FinetuningManifest):
        mean, deviation = checkpoint.manifest.target_scale
        deviation /= temperature
        for name in [name for name in weights if "classifier" in name]:
            weights[name] = weights[name] * deviation + (mean if name.endswith("bias") else 0.0)
    return weights
