"""A BERT's shape with every value known, as in config.json."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from bertpre.config.sections import ModelConfig
from bertpre.errors import UserError
from bertpre.storage import read_json

_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new"}


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            fitting = [n for n in range(1, 33) if self.hidden_size % n == 0]
            raise UserError(
                f"--num_attention_heads={self.num_attention_heads} does not divide "
                f"--hidden_size={self.hidden_size}. These do: {', '.join(map(str, fitting))}."
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes the fields that it knows from settings or from a config.json."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: values[name] for name in names if values.get(name) is not None})

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def parameters(self) -> int:
        """With the pooler and both pretraining heads."""
        hidden, inner = self.hidden_size, self.intermediate_size
        tables = self.vocab_size + self.max_position_embeddings + self.type_vocab_size + 2
        layer = 4 * hidden * hidden + 2 * hidden * inner + 9 * hidden + inner
        heads = 2 * hidden * hidden + 6 * hidden + self.vocab_size + 2
        return tables * hidden + self.num_hidden_layers * layer + heads

    def activations(self, length: int) -> int:
        """About how many numbers the backward pass keeps for one token."""
        layer = (
            9 * self.hidden_size
            + 2 * self.intermediate_size
            + 2 * self.num_attention_heads * length
        )
        return self.num_hidden_layers * layer

    def training_flops(self, length: int, masked_share: float) -> float:
        """Of the matrix products for one token, forward and backward, as our step does them."""
        hidden = self.hidden_size
        keys_and_values = 2 * hidden * hidden
        rest = 2 * hidden * (hidden + self.intermediate_size + length)
        head = hidden * (hidden + self.vocab_size)
        layers = self.num_hidden_layers
        return 6 * (layers * keys_and_values + (layers - 1) * rest + masked_share * (rest + head))


def read_bert_config(path: Path, model: str | None = None) -> dict[str, Any]:
    """The fields of `Architecture` in a config.json from Google, Hugging Face or bertpre."""
    content = read_json(path, "Name a BERT config.json.")
    for key, usual in [
        ("model_type", "bert"),
        ("position_embedding_type", "absolute"),
        ("is_decoder", False),
        ("tie_word_embeddings", True),
    ]:
        if content.get(key, usual) != usual:
            raise UserError(f"{model or path} has {key}={content[key]!r}: it is not a stock BERT.")
    names = [field.name for field in dataclasses.fields(Architecture)]
    values = {name: content[name] for name in names if name in content}
    if "hidden_size" not in values:
        raise UserError(f"{path} has no hidden_size. Name a BERT config.json.")
    if isinstance(activation := values.get("hidden_act"), str):
        values["hidden_act"] = _ACTIVATION_ALIASES.get(activation, activation)
    try:
        ModelConfig(**{name: value for name, value in values.items() if name != "vocab_size"})
    except UserError as error:
        raise UserError(f"{path}: {str(error).removeprefix('--')}") from None
    return values
