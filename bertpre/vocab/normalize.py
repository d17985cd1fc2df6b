"""The normalization before SentencePiece, in Python and as tokenizer.json spells it."""

import re
import unicodedata
from typing import Any

SPACE = "▁"
# What str.split() splits at, and SentencePiece's own mark for a space.
_SPACES = r"[\t-\r\x{1c}- \x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}▁]+"  # noqa: E501

_TURKISH_LOWER = {"İ": "i", "I": "ı"}


def has_turkish_casing(language: str) -> bool:
    """Whether I and İ are different letters, whose lower cases are ı and i."""
    return re.split("[-_]", language.lower())[0] in ("tr", "tur", "az", "aze")


def normalize(text: str, lower_case: bool, turkish: bool = False) -> str:
    """NFC and single spaces, none at the end. The usual NFKC would rewrite ㅋㅋ, 10² and ①."""
    text = unicodedata.normalize("NFC", text)
    if lower_case and turkish:
        for upper, lower in _TURKISH_LOWER.items():
            text = text.replace(upper, lower)
    if lower_case:  # tokenizers lowers a letter at a time, so it has no final sigma
        text = text.replace("Σ", "σ").lower()
    if text.isprintable() and "  " not in text and SPACE not in text:  # as most text is
        return text.rstrip()
    words = " ".join(text.replace(SPACE, " ").split())
    return f" {words}" if words and text.startswith(" ") else words


def normalizer_steps(lower_case: bool, turkish: bool = False) -> list[dict[str, Any]]:
    lowering: list[dict[str, Any]] = []
    if lower_case and turkish:
        for upper, lower in _TURKISH_LOWER.items():
            lowering.append({"type": "Replace", "pattern": {"String": upper}, "content": lower})
    if lower_case:
        lowering.append({"type": "Lowercase"})
    return [{"type": "NFC"}, *lowering, *space_steps()]


def space_steps() -> list[dict[str, Any]]:
    """A leading space stays: after `[MASK]`, it says that a new word begins."""
    return [
        {"type": "Replace", "pattern": {"Regex": _SPACES}, "content": " "},
        {"type": "Replace", "pattern": {"Regex": r" \z"}, "content": ""},
    ]
