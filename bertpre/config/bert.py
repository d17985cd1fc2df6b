"""The model config, as in config.json, and the presets that name the usual sizes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from bertpre.errors import UserError


class Preset(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int
    max_seq_length: int = 128


PRESETS = {
    "toy": Preset(3, 100, 5, 100, vocab_size=780, max_seq_length=100),
    "tiny": Preset(2, 128, 2, 512, vocab_size=8192),
    "mini": Preset(4, 256, 4, 1024, vocab_size=16384),
    "small": Preset(4, 512, 8, 2048, vocab_size=32000),
    "medium": Preset(8, 512, 8, 2048, vocab_size=32000),
    "base": Preset(12, 768, 12, 3072, vocab_size=32000),
    "large": Preset(24, 1024, 16, 4096, vocab_size=32000),
}
FAMILY_FIELDS = ("family", "embedding_size")


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """Of any family. `max_position_embeddings` counts only the positions that a token can have."""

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
    # No flag sets these two: they come with a pretrained model.
    family: str = "bert"  # its `model_type`
    embedding_size: int = 0  # ELECTRA's; 0 means the hidden size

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
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def has_nsp_head(self) -> bool:
        return self.family == "bert"

    @property
    def input_names(self) -> tuple[str, ...]:
        """What transformers' tokenizer gives this model."""
        names = ("input_ids", "attention_mask", "token_type_ids")
        return names if self.type_vocab_size > 1 else names[:2]

    def stock_fields(self) -> dict[str, Any]:
        """Those that a BERT's config.json has."""
        return {k: v for k, v in dataclasses.asdict(self).items() if k not in FAMILY_FIELDS}

    @property
    def encoder_parameters(self) -> int:
        """Of the embeddings and the layers."""
        hidden, inner, width = self.hidden_size, self.intermediate_size, self.embedding_width
        tables = self.vocab_size + self.max_position_embeddings + self.type_vocab_size + 2
        projection = (width + 1) * hidden if width != hidden else 0
        layer = 4 * hidden * hidden + 2 * hidden * inner + 9 * hidden + inner
        return tables * width + projection + self.num_hidden_layers * layer

    @property
    def parameters(self) -> int:
        """With the family's pretraining heads."""
        hidden, width = self.hidden_size, self.embedding_width
        mlm = (hidden + 3) * width + self.vocab_size
        nsp = (hidden + 1) * (hidden + 2) if self.has_nsp_head else 0  # with the pooler
        return self.encoder_parameters + mlm + nsp

    def activations(self, length: int) -> int:
        """About how many numbers the backward pass keeps for one token."""
        layer = (
            9 * self.hidden_size
            + 2 * self.intermediate_size
            + 2 * self.num_attention_heads * length
        )
        return self.num_hidden_layers * layer

    def training_flops(self, length: int, masked_fraction: float) -> float:
        """Of the matrix products for one token, forward and backward, as our step does them."""
        hidden = self.hidden_size
        keys_and_values = 2 * hidden * hidden
        rest = 2 * hidden * (hidden + self.intermediate_size + length)
        head = self.embedding_width * (hidden + self.vocab_size)
        layers = self.num_hidden_layers
        return 6 * (
            layers * keys_and_values + (layers - 1) * rest + masked_fraction * (rest + head)
        )
