"""Tells which encoding a file has, or refuses when its bytes do not tell."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

from bertpre.corpus.compression import open_bytes
from bertpre.errors import UserError

_BLOCK_BYTES = 1 << 16
_SEARCH_BYTES = 1 << 25  # how far to look for a first byte beyond ASCII

_BOMS = {  # UTF-32's mark begins with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive, or an Excel or Word file. Unpack it, or save it as CSV or text",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"\xd0\xcf\x11\xe0": "an Office or HWP file. Save it as CSV or text",
    rb"\{\\rtf": "an RTF file. Save it as plain text",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it, and name the folder",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


def detect_encoding(path: Path, given: str | None) -> str:
    """A Python codec name. `given` is --encoding, over which only a byte-order mark wins."""
    with open_bytes(path) as opened:
        head = opened.stream.read(_BLOCK_BYTES)
        for magic, what in _NOT_TEXT.items():
            if re.match(magic, head):
                raise UserError(f"{path} is {what}.")
        marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
        if known := marked or given or _unmarked_utf16(head):
            return known
        if len(_CONTROL.findall(head.decode("latin-1"))) > max(4, 0.03 * len(head)):
            raise UserError(
                f"{path} is binary, not text. Move it out of the input or, if it is text, "
                "name its encoding with --encoding."
            )
        evidence, block, searched = b"", head, 0
        while block and len(evidence) < _BLOCK_BYTES and searched < _SEARCH_BYTES:
            block += opened.stream.readline(_BLOCK_BYTES)  # so as not to end inside a character
            if not block.isascii():
                evidence += b"".join(x for x in block.splitlines(True) if not x.isascii())
            searched += len(block)
            block = opened.stream.read(_BLOCK_BYTES)
    return _choose(path, evidence) if evidence else "utf-8"


def _decode(sample: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)("replace").decode(sample)


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces and line ends leave zero bytes on one side only."""
    for name, high, low in [("utf-16-le", 1, 0), ("utf-16-be", 0, 1)]:
        if head[high::2].count(0) > max(2, 0.004 * len(head), 3 * head[low::2].count(0)):
            text = _decode(head, name)
            if "\ufffd" not in text and re.search(r"[ \n]", text):
                return name
    return None


def _is_within(character: str, encoding: str, first: bytes, last: bytes) -> bool:
    return first <= character.encode(encoding, "ignore") <= last


def _share(text: str, is_common: Callable[[str], bool]) -> float:
    characters = _BEYOND_ASCII.findall(text)
    return sum(map(is_common, characters)) / max(1, len(characters))


def _korean(text: str) -> float:
    """The characters of KS X 1001. Chinese read as CP949 is half Hangul too, but has no spaces."""
    hangul = _share(text, lambda c: _is_within(c, "cp949", b"\xb0\xa1", b"\xc8\xfe"))
    spaced = len(re.findall("[가-힣] [가-힣]", text)) > 0.05 * len(_BEYOND_ASCII.findall(text))
    if hangul < (0.4 if spaced else 0.8):
        return 0
    return _share(text, lambda c: len(c.encode("euc_kr", "ignore")) == 2)


def _japanese(text: str) -> float:
    kana = _share(text, lambda c: "\u3041" <= c <= "\u30ff")
    common = _share(text, lambda c: _is_within(c, "cp932", b"\x81\x40", b"\x98\x72"))
    return common if kana > 0.15 else 0


def _chinese(text: str) -> float:
    """The commoner half of GB 2312, and its punctuation."""
    if _share(text, lambda c: "\u3041" <= c <= "\u30ff") > 0.15:  # EUC-JP
        return 0
    if not re.search(r"[\u4e00-\u9fff]{3}", text):
        return 0
    return _share(
        text,
        lambda c: (
            _is_within(c, "gb2312", b"\xb0\xa1", b"\xd7\xf9")
            or _is_within(c, "gb2312", b"\xa1\xa1", b"\xa3\xfe")
        ),
    )


def _western(text: str) -> float:
    """Accents and curly quotes stand alone or in twos among ASCII letters."""
    runs = re.findall(r"[^\x00-\x7f]+", text)
    plausible = sum(len(run) for run in runs if len(run) <= 3 and "\ufffd" not in run)
    # Central European letters land on these signs, inside words.
    plausible -= 10 * len(re.findall(r"[A-Za-z][³¹¿¥£¾¼±¶¯][a-z]", text))
    return plausible / max(1, sum(map(len, runs)))


# How much of a file, read in each encoding, looks like the language that uses that encoding.
_LIKENESS = {"cp949": _korean, "cp932": _japanese, "gb18030": _chinese, "cp1252": _western}
# Their bytes also decode as Windows-1252, into the wrong letters.
_LOOKALIKES = ["cp1252", "cp1250", "cp1254", "cp1257"]


def _choose(path: Path, evidence: bytes) -> str:
    """`evidence` is lines with bytes beyond ASCII."""
    as_utf8 = _decode(evidence, "utf-8")
    bad = as_utf8.count("\ufffd") - evidence.count("\ufffd".encode())
    whole_lines = sum("\ufffd" not in line for line in as_utf8.splitlines())
    is_mixed = whole_lines > max(2, 0.2 * as_utf8.count("\n"))  # reading it will name the line
    if is_mixed or bad <= 0.25 * len(_BEYOND_ASCII.findall(as_utf8)):
        return "utf-8"
    sample = evidence[:_BLOCK_BYTES]
    scores = {name: likeness(_decode(sample, name)) for name, likeness in _LIKENESS.items()}
    best = max(scores, key=lambda name: scores[name])  # the first wins a tie
    if bad <= 2 and (scores[best] < 0.85 or _is_stray(_decode(evidence, "cp1252"))):
        return "utf-8"
    guess = _library_guess(sample, _LOOKALIKES if best == "cp1252" else None)
    if scores[best] >= 0.85 and (best != "cp1252" or _is_western(sample, guess)):
        return best
    raise UserError(
        f"{path} is not UTF-8, and its bytes do not settle which encoding it has. "
        f"Name it with --encoding{f' (perhaps --encoding={guess})' if guess else ''}, "
        "or save the file as UTF-8."
    )


def _is_stray(as_western: str) -> bool:
    """One or two odd bytes are damage, unless they read as everyday accents or punctuation."""
    return bool(re.search(r"[^\x00-\x7fà-üÀ-Üß‘’“”–—…£°©®§½]", as_western))


def _is_western(sample: bytes, guess: str | None) -> bool:
    """Whether the accents fit one Western alphabet, or no better reading is found."""
    text = _decode(sample, "cp1252")
    letters = [c for c in _BEYOND_ASCII.findall(text.lower()) if c.isalpha()]
    if len(letters) < 0.005 * len(text):  # English, with the odd foreign name
        return True
    alphabets = ["àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñºª", "áàâãçéêíóôõúüºª", "àèéìíòóùú", "åäöæøé"]
    fits = max(sum(c in alphabet for c in letters) for alphabet in alphabets) / len(letters)
    return fits >= 0.9 or guess is None or _decode(sample, guess) == text


def _library_guess(sample: bytes, among: list[str] | None) -> str | None:
    import charset_normalizer  # slow to import, and needed only for legacy files

    match = charset_normalizer.from_bytes(sample, cp_isolation=among).best()
    return match.encoding if match else None
