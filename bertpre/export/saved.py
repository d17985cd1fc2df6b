"""A trained model as plain data, wherever it came from."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from bertpre.config import Architecture
from bertpre.errors import UserError
from bertpre.run_folder import RunFolder
from bertpre.training.checkpoints import Checkpoint
from bertpre.vocab.files import read_tokenizer, vocabulary_hash
from bertpre.vocab.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class TaskHead:
    """What a fine-tuned model predicts, and from what."""

    task: str  # classification, multi_label or regression
    labels: list[str]
    head: str = "linear"
    text_columns: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Saved:
    name: str
    shape: Architecture
    weights: dict[str, np.ndarray]  # with the names and layouts of Hugging Face's BERT
    tokenizer: Tokenizer
    max_length: int  # that it was trained at
    objective: str = "mlm_nsp"
    task_head: TaskHead | None = None

    @classmethod
    def from_checkpoint(cls, run: RunFolder, checkpoint: Checkpoint) -> Self:
        made_from, weights = checkpoint.made_from, checkpoint.weights()
        check_vocabulary(run, checkpoint)
        task_head = TaskHead(**made_from["task_head"]) if "task_head" in made_from else None
        if "target_scale" in made_from:  # regression trains on standardized targets
            mean, deviation = made_from["target_scale"]
            for name in [name for name in weights if "classifier" in name]:
                weights[name] = weights[name] * deviation + mean * name.endswith("bias")
        return cls(
            str(run),
            Architecture(**made_from["shape"]),
            weights,
            read_tokenizer(run.vocab),
            made_from["max_length"],
            made_from["settings"].get("objective", "mlm_nsp"),
            task_head,
        )

    def missing(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        """The names in `shapes` that it lacks. A weight of another shape is refused."""
        for name in shapes.keys() & self.weights.keys():
            if self.weights[name].shape != shapes[name]:
                raise UserError(
                    f"{self.name}: {name} has shape {self.weights[name].shape}, but its "
                    f"config.json means {shapes[name]}. Restore the model's files."
                )
        missing = [name for name in shapes if name not in self.weights]
        if lost := [x for x in missing if x.startswith(("bert.embeddings", "bert.encoder"))]:
            raise UserError(f"{self.name} lacks {lost[0]}, so it is not a whole BERT.")
        return missing


def check_vocabulary(run: RunFolder, checkpoint: Checkpoint) -> None:
    if checkpoint.made_from["vocabulary"] != vocabulary_hash(run.vocab):
        raise UserError(
            f"{checkpoint.folder} was trained with another vocabulary than {run.vocab}. "
            "Put that one back, or use a new --output_dir."
        )


def layers_of(names: Iterable[str]) -> str:
    """Weights in words: `bert.pooler.dense` for its weight and its bias."""
    return ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in names))


def card_facts(checkpoint: Checkpoint) -> dict[str, Any]:
    state = checkpoint.state
    heldout = state.evaluation if state.evaluation.get("step") == state.step else {}
    return {
        "step": state.step,
        "tokens": state.tokens,
        "seconds": state.seconds,
        "heldout": heldout,
        "weights_sha256": checkpoint.weights_sha256,
    }
