"""The `--remote` URL. No message made here repeats a part of it that could be the password."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from shmcache._util.durations import parse_seconds

_TLS_SCHEMES = ("valkeys", "rediss")
_SCHEMES = ("valkey", "redis", *_TLS_SCHEMES, "unix")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SETTINGS = ("expiry", "prefix", "cluster", "password_file", *_TLS_FILES)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_EXPIRY = 10**9 * 86400
_MAX_PASSWORD_FILE_BYTES = 64 << 10
_FORM = (
    "Write it as valkey://[USER:PASSWORD@]HOST[:PORT][/DB][?SETTING=VALUE&...], "
    "and percent-encode any / ? # [ ] in the password."
)


@dataclass(frozen=True)
class RemoteUrl:
    scheme: str
    host: str  # or the path of a Unix socket
    port: int
    db: int
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    password_file: str | None
    expiry: int
    prefix: str
    cluster: bool | None  # None: ask the server
    tls_files: dict[str, str]

    @property
    def tls(self) -> bool:
        return self.scheme in _TLS_SCHEMES

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}" + (f"/{self.db}" if self.db else "")

    @classmethod
    def parse(cls, url: str) -> RemoteUrl:
        """Raises `ValueError`."""
        try:
            parts = urlsplit(url.strip())
            port = parts.port
            query = parse_qsl(parts.query, keep_blank_values=True)
        except ValueError:
            raise ValueError(f"the remote URL has a bad host or port. {_FORM}") from None
        if parts.scheme not in _SCHEMES:
            schemes = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
            raise ValueError(f"the remote URL must start with one of {schemes}. {_FORM}")
        unix = parts.scheme == "unix"
        host = unquote(parts.path) if unix else parts.hostname
        db = "" if unix else parts.path.strip("/")
        if (
            not host
            or port == 0
            or parts.fragment
            or (unix and (parts.hostname or "@" in parts.path))
            or not re.fullmatch(r"[0-9]{0,9}", db)
        ):
            raise ValueError(f"the remote URL is malformed. {_FORM}")
        settings = {name.strip().lower(): value.strip() for name, value in query}
        if len(settings) < len(query) or not settings.keys() <= set(_SETTINGS):
            raise ValueError(
                "the remote URL's query has an unknown or repeated setting. "
                f"It takes {', '.join(_SETTINGS)}."
            )
        remote = cls(
            scheme=parts.scheme,
            host=host,
            port=port or 6379,
            db=int(db or 0),
            username=unquote(parts.username or "") or None,
            password=_password(unquote(parts.password or ""), settings.get("password_file")),
            password_file=settings.get("password_file"),
            expiry=_expiry(settings.get("expiry", "1h")),
            prefix=_prefix(settings.get("prefix", "shmcache")),
            cluster=_cluster(settings.get("cluster")),
            tls_files={name: settings[name] for name in _TLS_FILES if name in settings},
        )
        remote._check()
        return remote

    def _check(self) -> None:
        if self.username and not self.password:
            raise ValueError(
                "the remote URL has a user but no password. "
                "Write USER:PASSWORD@HOST, or :PASSWORD@HOST for the default user."
            )
        if self.cluster and self.scheme == "unix":
            raise ValueError("a cluster is reached over TCP, not through a Unix socket.")
        if self.tls_files and not self.tls:
            raise ValueError("the remote URL names TLS files, so it must start with valkeys://.")
        if "ssl_keyfile" in self.tls_files and "ssl_certfile" not in self.tls_files:
            raise ValueError("the remote URL has ssl_keyfile, so it needs ssl_certfile too.")
        for name, path in self.tls_files.items():
            if os.path.exists(path) and not os.path.isfile(path):
                raise ValueError(f"{name} {path!r} is not a regular file.")
            _read(name, path, 0)


def _read(setting: str, path: str, most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(most)
    except OSError as error:
        raise ValueError(f"cannot read {setting} {path!r}: {error.strerror}.") from None


def _password(inline: str, path: str | None) -> str | None:
    if path is None:
        return inline or None
    if inline:
        raise ValueError("the remote URL has both a password and password_file. Give one.")
    return read_password(path)


def read_password(path: str) -> str:
    """Raises `ValueError`."""
    raw = _read("password_file", path, _MAX_PASSWORD_FILE_BYTES + 1)
    if len(raw) > _MAX_PASSWORD_FILE_BYTES:
        raise ValueError(f"password_file {path!r} is over 64 KiB, so it holds no password.")
    try:
        utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        lines = [line for line in text.splitlines() if line.strip()]
    except UnicodeDecodeError:
        lines = []
    if len(lines) != 1:
        raise ValueError(f"password_file {path!r} must hold one line of UTF-8: the password.")
    return lines[0]


def _expiry(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (seconds := float(parse_seconds(text, most=_MAX_EXPIRY, allow_zero=False))).is_integer():
            return int(seconds)
    raise ValueError("expiry must be whole seconds above 0, or a time such as 30m, 1h30m or 2d.")


def _prefix(text: str) -> str:
    # Braces would move every key to one slot of a cluster.
    if not re.fullmatch(r"[A-Za-z0-9_.:/-]{1,64}", text):
        raise ValueError("prefix must be 1 to 64 letters, digits or any of _ . : / -")
    return text


def _cluster(text: str | None) -> bool | None:
    if text is not None and text.lower() not in _BOOLEANS:
        raise ValueError("cluster must be true or false. Leave it out to ask the server.")
    return None if text is None else _BOOLEANS[text.lower()]
