"""URLs in settings. Their credentials stay in this module's memory, so no config can leak them.

`https://me:password@host/a.txt?token=secret` becomes `https://host/a.txt?hidden=DIGEST`.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterator

from bertpre.errors import UserError

_SCHEME = r"[A-Za-z][A-Za-z0-9+]+://"
# A password may have been pasted with a bare / or ? in it. A colon before digits is a port's,
# and one before // is that of the next URL in a list.
_LOGIN = r"(?:[^/:?#\[]*:(?!//|\d+(?:[/?#,]|$))[^@]*)?[^/?#]*@"
_PARTS = re.compile(rf"({_SCHEME})({_LOGIN})?(.*)", re.DOTALL)
_HIDDEN = re.compile(r"\?hidden=[0-9a-f]{10}$")
# The parameters that a new signature for the same file changes, by one that marks their scheme.
# Elsewhere, a name such as `st` may say which file is meant.
_SIGNATURES = {
    "x-amz-signature": r"x-amz-.*",
    "x-goog-signature": r"x-goog-.*",
    "signature": r"signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid",
    "sv": r"sig|sk?[te]",  # Azure's
    "password": r"password",
}
_LIKE_A_PATH = re.compile(r"[^=&%]*(/[^=&%]*|\.[A-Za-z]\w*)")

_credentials: dict[str, tuple[str, str]] = {}  # the login and the query, by the URL without them


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(rf"\s*{_SCHEME}", name))


def check_is_path(flag: str, name: object) -> None:
    if is_url(name):
        raise UserError(f"--{flag} takes no URL. Only text and tables are read from URLs.")


def is_hidden_url(url: str) -> bool:
    return bool(_HIDDEN.search(url))


def credentials_of(url: str) -> tuple[str, str] | None:
    """`user:password@` and `?query`. None if they were given to another process."""
    return _credentials.get(url) if is_hidden_url(url) else ("", "")


def bare(url: str) -> str:
    return _HIDDEN.sub("", url)


def hide_credentials(url: str) -> str:
    """Any parameter may be a secret, so the whole query goes. The digest tells two files apart."""
    parts = _PARTS.match(url.strip())
    assert parts, "a URL"
    scheme, login, rest = parts[1].lower(), parts[2] or "", parts[3]
    # In a bucket, ? is a glob's.
    query_starts = r"(?=[?#])" if scheme.startswith("http") else r"(?=\?[\w-]+=)"
    path, query = [*re.split(query_starts, rest, maxsplit=1), ""][:2]
    if not login and (not query or _HIDDEN.match(query)):
        return scheme + rest
    parameters = [(x.partition("=")[0].lower(), x) for x in query[1:].split("&")]
    signing = [_SIGNATURES[name] for name, _ in parameters if name in _SIGNATURES]
    naming = [x for name, x in parameters if not any(re.fullmatch(y, name) for y in signing)]
    digest = hashlib.sha256(ascii([login.partition(":")[0], naming]).encode()).hexdigest()
    hidden = f"{scheme}{path}?hidden={digest[:10]}"
    _credentials[hidden] = login, query.partition("#")[0]
    return hidden


def split_off_urls(names: str) -> Iterator[str]:
    """Of a comma-separated list: each URL, and the text between them, which may be a list."""
    while found := re.search(rf"(?:^|,)\s*({_SCHEME}(?:{_LOGIN})?[^,]*)", names):
        if found.start():
            yield names[: found.start()]
        url, rest = found[1], names[found.end() :].split(",")[1:]
        while rest and not _begins_another(url, rest[0].strip()):
            url += f",{rest.pop(0)}"
        yield url.strip()
        names = ",".join(rest)
    if names:
        yield names


def _begins_another(url: str, text: str) -> bool:
    """Whether the text after a comma is the next entry, and not more of the URL."""
    path = os.path.expanduser(text)
    if not text or is_url(text) or is_hidden_url(url) or os.path.exists(path) or glob.glob(path):
        return True
    # A server may ignore the end of a query, and so would not tell of a mistyped path there.
    return "?" in url and bool(_LIKE_A_PATH.fullmatch(text))


def hide_all_credentials(names: str) -> str:
    """In a comma-separated list. Other text stays as it is."""
    names = re.sub(r"^(https?|s3|gs|hf):/(?!/)", r"\1://", names)  # as pathlib leaves a URL
    if "://" not in names:
        return names
    return ",".join(hide_credentials(x) if is_url(x) else x for x in split_off_urls(names))


def without_urls(message: str) -> str:
    """For another library's words, which may quote a credential, or a signed redirect."""
    for secret in (x.strip("?@") for both in _credentials.values() for x in both):
        message = message.replace(secret, "…") if len(secret) > 3 else message
    return re.sub(rf"{_SCHEME}\S+|(?<=\w)\?\S+=\S+", "…", message)
