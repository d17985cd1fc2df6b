"""Opens a file's bytes, unpacking it if its first bytes say that it is compressed."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bertpre.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class _Codec(NamedTuple):
    magic: bytes  # a pattern for the first bytes
    suffixes: tuple[str, ...]
    open: Callable[[BinaryIO], Any]


_CODECS = {
    "gzip": _Codec(rb"\x1f\x8b", (".gz", ".gzip"), gzip.open),
    "bzip2": _Codec(rb"BZh[1-9](1AY&SY|\x17rE8P)", (".bz2",), bz2.open),
    "xz": _Codec(rb"\xfd7zXZ\x00", (".xz",), lzma.open),
    "zstd": _Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", (".zst", ".zstd"), zstd.open),
}


class Bytes(NamedTuple):
    stream: BinaryIO  # unpacked
    raw: BinaryIO  # as on disk; its position tells the progress
    compression: str | None


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Bytes]:
    with path.open("rb") as raw:
        head = raw.read(16)
        raw.seek(0)
        name = next((name for name, codec in _CODECS.items() if re.match(codec.magic, head)), None)
        if name is None:
            yield Bytes(raw, raw, None)
            return
        try:
            with _CODECS[name].open(raw) as stream:
                yield Bytes(stream, raw, name)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"{path} is a truncated or damaged {name} archive ({error}). "
                "Download or copy it again."
            ) from None


def content_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    packed = any(path.suffix.lower() in codec.suffixes for codec in _CODECS.values())
    return (Path(path.stem) if packed else path).suffix.lower()
