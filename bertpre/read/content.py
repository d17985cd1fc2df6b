"""Whether a text is prose, or DNA, proteins, molecules or logs, and the defaults that suit it."""

import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from bertpre.config import Config

log = logging.getLogger(__name__)

PROSE, LOGS = "", "logs"
DNA, PROTEINS, SMILES, SEQUENCES = "DNA or RNA", "proteins", "SMILES", "sequences"
_LINES, _CHARACTERS = 300, 2000  # that are looked at, and of each
_SHORTEST, _SHORTEST_UNKNOWN = 6, 30  # mean lengths. A list of words or of labels has less.
_LARGEST_ALPHABET = 512  # room for ASCII, beside the bytes
# Only ASCII counts, so Chinese, Japanese and Thai are prose, though they have no spaces either.
_UNSPACED = re.compile(r"(?!\w+://)[!-~]+")  # a URL is made of words
_BASE = re.compile(r"[ACGTUN-]", re.IGNORECASE)
_AMINO_ACID = re.compile(r"[AC-IK-NP-TV-Y*-]", re.IGNORECASE)  # words have many of B, O and U
_MOLECULE = re.compile(r"(?=.*[Cc])(\[[^\]]+\]|Br|Cl|[BCNOPSFIbcnops*\d()=#$:/\\.%>-])+")
_LOG_LINE = re.compile(
    r".{0,80}?(\d\d:\d\d:\d\d|\b(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|FATAL|CRITICAL)\b)"
)


def content_of(texts: Iterable[str]) -> str:
    """What the first lines of a file, or the first cells of a column, hold."""
    lines = [line[:_CHARACTERS] for text in texts if (line := text.strip())][:_LINES]
    if not lines:
        return PROSE
    unspaced = [line for line in lines if _UNSPACED.fullmatch(line)]
    if len(unspaced) < 0.9 * len(lines):
        return LOGS if _is_log(lines) else PROSE
    text, length = "".join(unspaced), statistics.fmean(map(len, unspaced))
    if length < _SHORTEST:
        return PROSE
    if len(_BASE.findall(text)) > 0.95 * len(text):
        return DNA
    if sum(map(_is_molecule, unspaced)) > 0.9 * len(unspaced):
        return SMILES
    if len(_AMINO_ACID.findall(text)) > 0.98 * len(text) and len(text) > 10 * _SHORTEST:
        return PROTEINS
    return SEQUENCES if length >= _SHORTEST_UNKNOWN else PROSE


def _is_molecule(line: str) -> bool:
    """A digit opens a ring that the same digit closes, which it does not in an id like CB-1234."""
    rings = re.sub(r"\[.*?\]|\D", "", line)
    return bool(_MOLECULE.fullmatch(line)) and not any(rings.count(x) % 2 for x in set(rings))


def _is_log(lines: list[str]) -> bool:
    """Chats, tweets and transcripts have times too, but only a log keeps repeating its words."""
    if sum(bool(_LOG_LINE.match(line)) for line in lines) <= max(4, 0.6 * len(lines)):
        return False
    words = ([x for x in line.split() if not re.search(r"\d", x)] for line in lines)
    pairs = [pair for own in words for pair in itertools.pairwise(["", *own])]
    return len(set(pairs)) <= 0.5 * len(pairs)


def with_defaults_for(
    content: str, asked: Config, learned: Mapping[str, Any], may_be_prose: bool
) -> Config:
    """For a text that is not prose. `learned` are the settings of any vocabulary the run has."""
    given, derived = asked.given(), dict[str, Any](objective="mlm")
    if content != LOGS and not (asked.model.init_checkpoint or asked.vocab.vocab_file):
        # The run's vocabulary stays, though the flags that made it are not given again.
        # Learned tokens would cut a motif otherwise wherever it stands, and blur its position.
        kind = learned.get("vocab_type", "char")
        derived["vocab_type"] = asked.vocab.vocab_type if "vocab_size" in given else kind
        # In these two, lower case only marks repeats.
        derived["do_lower_case"] = learned.get("do_lower_case", content in (DNA, PROTEINS))
        if (derived | given)["vocab_type"] == "char":
            # A few letters have no topics, and their counts would fill only a few dimensions.
            derived |= {"bow_loss_weight": 0.0, "cooccurrence_init": False}
            derived["vocab_size"] = _LARGEST_ALPHABET
    asked = asked.with_derived({k: v for k, v in derived.items() if k not in given})
    flags = [f"--objective={asked.examples.objective}"]
    if "vocab_type" in derived:
        flags.append(f"--vocab_type={asked.vocab.vocab_type}")
        flags += ["--do_lower_case"] * asked.vocab.do_lower_case
    log.info(
        "The text is %s, so it is not split into sentences, and the run has %s.%s",
        content, " ".join(flags), " If it is prose, give --line_layout=paragraph." * may_be_prose,
    )  # fmt: skip
    return asked
