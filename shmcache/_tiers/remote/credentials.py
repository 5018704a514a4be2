"""The password and the certificates, read again when their files change."""

from __future__ import annotations

import contextlib
import os
import ssl
import threading

from shmcache._tiers.remote.url import RemoteUrl, read_password

# A server quotes at most 128 characters of a command in an error, so only a password's start shows.
_QUOTED_CHARACTERS = 16


class Credentials:
    """Threads may share it. While a file is missing or half written, its last content is used."""

    def __init__(self, url: RemoteUrl) -> None:
        self._url = url
        self._password = self._previous = url.password
        self._lock = threading.Lock()
        self._context: ssl.SSLContext | None = None
        self._file_versions: list[tuple[int, int]] = []

    def password(self) -> str | None:
        """The password for a new connection."""
        path = self._url.password_file
        if path and os.path.isfile(path):  # A pipe can be read only once.
            with self._lock, contextlib.suppress(ValueError):
                if (password := read_password(path)) != self._password:
                    self._previous, self._password = self._password, password
        return self._password

    def scrub(self, text: str) -> str:
        """`text` up to the password, which a server's error may quote."""
        for password in filter(None, (self._password, self._previous)):
            if len(password) <= _QUOTED_CHARACTERS:
                text = text.replace(password, "***")
            elif (start := text.find(password[:_QUOTED_CHARACTERS])) >= 0:
                text = text[:start] + "***"
        return text

    def tls_context(self) -> ssl.SSLContext:
        """Raises `OSError` if the files have never been usable."""
        files = self._url.tls_files
        with self._lock:
            try:
                versions = [(s.st_ino, s.st_mtime_ns) for s in map(os.stat, files.values())]
                if self._context is None or versions != self._file_versions:
                    self._context, self._file_versions = _tls_context(files), versions
            except OSError:
                if self._context is None:
                    raise
            return self._context


def _tls_context(files: dict[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 turns this on, and then refuses certificates that managed services issue, such as
    # those with no Authority Key Identifier. The chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if "ssl_ca_certs" in files:
        context.load_verify_locations(files["ssl_ca_certs"])
    if "ssl_certfile" in files:
        # With no password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password="")
    return context
