"""Turns a URL into a local file or folder, through fsspec, so that no reader knows of URLs.

Each URL has a folder in the cache. A command asks its server once, and downloads what has changed.
"""

import contextlib
import hashlib
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import filelock

from bertpre import storage
from bertpre.config import urls
from bertpre.errors import UserError
from bertpre.progress import Progress

log = logging.getLogger(__name__)

SHARDS = ".shards"  # ends the name of a folder that holds the matches of a glob
_PACKAGES = {
    "https": "aiohttp", "http": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"
}  # fmt: skip
_LOGINS = {
    "s3": "S3 reads credentials from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws. For "
    "a public bucket, set FSSPEC_S3_ANON=true.",
    "gs": "Google Cloud reads credentials from GOOGLE_APPLICATION_CREDENTIALS, or from gcloud.",
    "hf": "A private or gated dataset needs `hf auth login`, or HF_TOKEN.",
}
_VERSION_KEYS = ("ETag", "Last-Modified", "etag", "blob_id", "xet_hash")  # each back end's own
_SILENT_SECONDS = 30
_RECORD_VERSION = 1


class _RemoteFile(NamedTuple):
    address: str  # may hold credentials
    size: int  # 0 if the server does not say
    version: str  # empty if it does not say


class _Listing(NamedTuple):
    system: Any  # fsspec's
    root: str  # the file or the folder that stands for the URL
    files: dict[str, _RemoteFile]  # by their paths in the URL's folder


# What this command knows, by URL.
_listings: dict[str, _Listing] = {}
_copies: dict[str, Path] = {}


def local_path(name: str | Path) -> Path:
    """A URL's whole copy, which is downloaded if need be. Any other name is a path already."""
    if not urls.is_url(name):
        return Path(name).expanduser()
    check(url := urls.hide_credentials(str(name)))
    if url not in _copies:
        _copies[url] = _download(url, _listings[url])
    return _copies[url]


def start_afresh(known: Iterable[str]) -> None:
    """Servers are asked again, but not for a `known` URL that has a whole copy in the cache."""
    _listings.clear()
    _copies.clear()
    _copies.update({url: copy for url in known if (copy := _whole_copy(url))})


def was_asked(url: str) -> bool:
    """Whether its server has answered this command."""
    return url in _listings


def check(url: str) -> None:
    """Refuses a URL that does not answer, or that names no file. Nothing is downloaded."""
    if url in _listings or url in _copies:
        return
    scheme = url.partition(":")[0]
    if scheme not in _PACKAGES:
        raise UserError(f"{url} cannot be read. Use one of {'://, '.join(_PACKAGES)}://.")
    if scheme in _LOGINS and urls.is_hidden_url(url):
        raise UserError(f"{urls.bare(url)}: leave its login or its query out. {_LOGINS[scheme]}")
    if not (credentials := urls.credentials_of(url)):
        if not (copy := _whole_copy(url)):
            raise UserError(
                f"{urls.bare(url)} was given with a password or a query, and those are never "
                "stored. Give its flag again, with the whole URL."
            )
        log.info("%s is read as it was downloaded. To ask its server, give the whole URL.", url)
        _copies[url] = copy
        return
    with _explained(url, "cannot be read", f"Check the URL. {_LOGINS.get(scheme, '')}"):
        _listings[url] = _list(urls.bare(url), *credentials)


@contextlib.contextmanager
def _explained(url: str, what: str, fix: str) -> Iterator[None]:
    """The library's exception is not chained, since a traceback would show its URL."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each back end has its own classes
        raise UserError(f"{urls.bare(url)} {what}: {_reason(error)}. {fix}".strip()) from None


def _reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):  # over HTTP, fsspec calls every failure so
        return _reason(error.__cause__) if error.__cause__ else "it does not exist"
    if isinstance(error, TimeoutError):
        return "the server does not answer"
    if (status := getattr(error, "status", 0)) and hasattr(error, "request_info"):  # aiohttp's
        return f"the server answers with the status {status}"
    words = urls.without_urls(str(error)).strip().partition("\n")[0].rstrip(".")
    return words or type(error).__name__


def _file_system(url: str) -> Any:
    import fsspec  # slow to import

    scheme, options = url.partition(":")[0], {}
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ImportError:
        package = _PACKAGES[scheme]
        raise UserError(f"{url} needs the package {package}: pip install {package}") from None
    if scheme.startswith("http"):
        import aiohttp

        logging.getLogger("fsspec.http").setLevel(logging.INFO)  # at DEBUG, it logs whole URLs
        # By default, aiohttp ends any download after five minutes, and ignores proxies and .netrc.
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options = {
            "client_kwargs": {"timeout": timeout, "trust_env": True},
            "encoded": True,  # or a signature would no longer fit its URL
            "simple_links": False,
        }
    return kind(skip_instance_cache=True, **options)  # so no old listing is reused


def _list(url: str, login: str, query: str) -> _Listing:
    system, (scheme, _, path) = _file_system(url), url.partition("://")
    is_web = scheme.startswith("http")
    magic = None if query else re.search(r"/.*?([*?\[])", path)
    folder = path[: magic.start(1)].rpartition("/")[0] if magic else path.rstrip("/")
    name = unquote(folder.rpartition("/")[2]).replace("/", "_").lstrip(".")[-60:] or "download"
    if is_web:
        start = f"{scheme}://{quote(login[:-1], safe='%:')}{login[-1:]}"
        address, folder = (start + _quoted(x) for x in (path + query, folder))
        info = {} if magic else system.info(address)
        is_folder = path.endswith("/") and not query and info.get("mimetype") == "text/html"
        links = _linked_files(system, f"{folder}/", address) if magic or is_folder else ()
        found = {x: system.info(x) for x in links}
    else:
        address, info = path, {} if magic else system.info(path)
        is_folder, found = info.get("type") == "directory", {}
        matches = system.glob(path, detail=True) if magic else {folder: info} if is_folder else {}
        for match, about in matches.items():
            is_file = about["type"] == "file"
            found |= {match: about} if is_file else system.find(match, detail=True)
    if not (magic or is_folder):
        return _Listing(system, name, {name: _described(address, info)})

    root, files = name + SHARDS * bool(magic), {}
    for address, info in found.items():
        inside = (unquote if is_web else str)(address.removeprefix(folder))
        if ".." in re.split(r"[/\\]", inside):
            raise UserError(f"{url} holds {inside!r}, which leads out of its folder. Rename it.")
        if not address.endswith("/"):  # which marks a folder in a bucket
            files[Path(f"{root}/{inside}").as_posix()] = _described(address, info)
    if not files:
        hint = " Over HTTP, that takes a page that links to them." * is_web
        raise UserError(f"{url} names no files.{hint} Check the URL.")
    return _Listing(system, next(iter(files)) if magic and len(files) == 1 else root, files)


def _quoted(text: str) -> str:
    """Spaces and letters beyond ASCII. What is quoted already stays so."""
    return quote(text, safe="%/:?=&@!$'()*+,;[]|")


def _linked_files(system: Any, folder: str, pattern: str) -> Iterator[str]:
    """From index pages. fsspec's own glob would pass over a page that fails, in silence."""
    from fsspec.utils import glob_translate

    def walk(page: str, matches: Callable[[str], object], depth: float) -> Iterator[str]:
        for link in system.ls(page, detail=False):
            # Links that sort the page, or that lead elsewhere.
            if link == page or re.search(r"[?#]|://|(^|/)\.\.?(/|$)", link.removeprefix(page)):
                continue
            is_match = matches(link.rstrip("/"))
            if not link.endswith("/"):
                yield from [link] if is_match else []
            elif is_match or depth > 1:
                yield from walk(link, *((bool, math.inf) if is_match else (matches, depth - 1)))

    inside = pattern.removeprefix(folder).rstrip("/") or "*"
    regex = re.compile(re.escape(folder) + glob_translate(inside))
    return walk(folder, regex.match, math.inf if "**" in inside else inside.count("/") + 1)


def _described(address: str, info: dict[str, Any]) -> _RemoteFile:
    version = " ".join(str(info[key]) for key in _VERSION_KEYS if info.get(key))
    return _RemoteFile(address, info.get("size") or 0, version)


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _folder(url: str) -> Path:
    return storage.cache_folder() / "downloads" / _digest(url)


def _whole_copy(url: str) -> Path | None:
    folder = _folder(url)
    with contextlib.suppress(UserError, OSError):
        record = storage.read_record(folder / ".state" / storage.RECORD, _RECORD_VERSION, "")
        if all((folder / name).stat().st_size == size for name, size in record["sizes"].items()):
            return Path(folder, record["root"])
    return None


def _download(url: str, listing: _Listing) -> Path:
    """A file takes its name when it is whole, and the record is written when all are."""
    folder, files = _folder(url), listing.files
    state, record = folder / ".state", folder / ".state" / storage.RECORD

    def stamp(name: str) -> str:
        return json.dumps([files[name].version, files[name].size, (folder / name).stat().st_size])

    def is_current(name: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(files[name].version) and (state / _digest(name)).read_text() == stamp(name)
        return False

    fix = f"Run the command again: whole files are kept, in {folder} (see XDG_CACHE_HOME)."
    with _explained(url, "could not be downloaded", fix):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the text may be private
        state.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(state / "lock"), Progress("Downloading") as progress:
            for path in folder.rglob("*"):
                is_gone = path.relative_to(folder).as_posix() not in files
                if is_gone and path.parent != state and path.is_file():
                    path.unlink()
            wanted = [name for name in files if not is_current(name)]
            total, done = sum(files[name].size for name in wanted), 0
            if wanted:
                size = f"{total / 1e6:,.1f} MB of " if total >= 1e5 else ""
                log.info("Downloading %s%s to %s", size, urls.bare(url), folder)

            def advance(count: int) -> None:
                nonlocal done
                done += count
                progress.update(done / (total or math.inf))

            for name in wanted:
                _get(listing.system, files[name], folder / name, advance)
                record.unlink(missing_ok=True)  # it would vouch for old files beside new ones
                (state / _digest(name)).write_text(stamp(name))
            sizes = {name: (folder / name).stat().st_size for name in files}
            storage.write_record(record, _RECORD_VERSION, {"root": listing.root, "sizes": sizes})
    return folder / listing.root


def _get(system: Any, remote: _RemoteFile, path: Path, advance: Callable[[int], None]) -> None:
    from fsspec.callbacks import NoOpCallback

    callback = NoOpCallback()  # with any other class, the Hub takes a slow path
    callback.relative_update = advance
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.new_file(path, follows_link=False) as file:
        system.get_file(remote.address, str(file.name), callback=callback)
        if remote.size not in (0, size := Path(file.name).stat().st_size):
            raise OSError(f"{path.name} came with {size:,} bytes, and not {remote.size:,}")
