"""Tells from a few lines whether a text is prose, or DNA, proteins, molecules or logs."""

import re
import statistics
from collections.abc import Iterable

PROSE, LOGS = "", "logs"
DNA, PROTEINS, SMILES, SEQUENCES = "DNA or RNA", "proteins", "SMILES", "sequences"
_LINES, _CHARACTERS = 300, 2000  # that are looked at, and of each
_SHORTEST, _SHORTEST_UNKNOWN = 6, 30  # mean lengths. A list of words or of labels has less.
# Only ASCII counts, so Chinese, Japanese and Thai are prose, though they have no spaces either.
_UNSPACED = re.compile(r"[!-~]+")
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
        has_times = sum(bool(_LOG_LINE.match(line)) for line in lines) > max(4, 0.6 * len(lines))
        return LOGS if has_times else PROSE
    text, length = "".join(unspaced), statistics.fmean(map(len, unspaced))
    if length < _SHORTEST:
        return PROSE
    if len(_BASE.findall(text)) > 0.95 * len(text):
        return DNA
    is_numbered = sum(map(str.isdigit, text)) > len(text) / 3  # as ids such as CB-1234 are
    molecules = sum(bool(_MOLECULE.fullmatch(line)) for line in unspaced)
    if molecules > 0.9 * len(unspaced) and not is_numbered:
        return SMILES
    if len(_AMINO_ACID.findall(text)) > 0.98 * len(text) and len(text) > 10 * _SHORTEST:
        return PROTEINS
    return SEQUENCES if length >= _SHORTEST_UNKNOWN else PROSE
