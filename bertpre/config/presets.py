"""Model sizes by name."""

from typing import NamedTuple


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
