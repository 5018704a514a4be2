"""Sends a group of chunks to the server, and publishes those whose read is proven good."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Sequence

import xxhash

from shmcache._pool.tenants import Origin
from shmcache._pool.tier.chunks import Outgoing
from shmcache._tiers import codec
from shmcache._tiers.record import Header, Keyspace, TierError
from shmcache._tiers.remote.client import RemoteClient
from shmcache._tiers.remote.connection import Command, ErrorReply

# A pipeline carries this much, which bounds both our memory and the bytes that we keep pinned.
PIPELINE_BYTES = 4 << 20
_UNFINISHED_SECONDS = 60


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.codec = codec.Codec()
        self.packed: memoryview | None = None

    def buffer(self) -> memoryview:
        if self.packed is None:
            self.packed = memoryview(bytearray(PIPELINE_BYTES + codec.MAX_PACKED_BYTES))
        return self.packed


_scratch = _Scratch()


class Upload:
    """One chunk on its way to the hash `name`.

    Attributes:
        error: The first reply that failed it, if any.
        nbytes: How many bytes of its value have been sent.
    """

    def __init__(self, chunk: Outgoing, name: str) -> None:
        self.chunk, self.name = chunk, name
        self.temporary = f"{{{name}}}:{secrets.token_hex(6)}"  # The braces keep it on one node.
        self.error: TierError | None = None
        self.nbytes = 0


class _Pipeline:
    """Commands that are sent together. A command that fails does so for its own upload alone."""

    def __init__(self, client: RemoteClient) -> None:
        self._client = client
        self._commands: list[Command] = []
        self._owners: list[Upload] = []

    def add(self, upload: Upload, *commands: Command) -> None:
        self._commands += commands
        self._owners += [upload] * len(commands)

    def flush(self) -> None:
        for upload, reply in zip(self._owners, self._client.run(self._commands), strict=True):
            if isinstance(reply, TierError):
                upload.error = upload.error or reply
        self._commands, self._owners = [], []


def send(
    client: RemoteClient,
    keyspace: Keyspace,
    uploads: Sequence[Upload],
    life: Callable[[Origin], int],
    compress: bool,
) -> None:
    """Sets `stored` on each chunk that is published, and `error` on each upload that fails.

    `life` gives the seconds for which the server is to keep a chunk.
    """
    pipeline = _Pipeline(client)
    headers = _send_frames(pipeline, keyspace, uploads, compress)
    good = []
    for upload, header in zip(uploads, headers, strict=True):
        expiry = life(header.origin)
        if upload.error or not upload.chunk.validate() or not expiry:
            pipeline.add(upload, ("UNLINK", upload.temporary))
            continue
        good.append(upload)
        pipeline.add(
            upload,
            ("HSET", upload.temporary, "header", header.pack()),
            ("EXPIRE", upload.temporary, expiry),
            ("RENAME", upload.temporary, upload.name),
        )
    pipeline.flush()
    for upload in good:
        if isinstance(upload.error, ErrorReply) and upload.error.code == "TRYAGAIN":
            _rename_in_migrating_slot(pipeline, upload)
        upload.chunk.stored = upload.error is None


def _send_frames(
    pipeline: _Pipeline, keyspace: Keyspace, uploads: Sequence[Upload], compress: bool
) -> list[Header]:
    headers, queued = [], 0
    for upload in uploads:
        method = _scratch.codec.choose(upload.chunk.data) if compress else codec.RAW
        value_sum = xxhash.xxh3_64()
        for number, frame in enumerate(codec.frames(upload.chunk.data)):
            if queued >= PIPELINE_BYTES:
                pipeline.flush()
                queued = 0
            if upload.error:
                break
            value_sum.update(frame)
            stored = frame
            if method != codec.RAW:
                free = _scratch.buffer()[queued:]
                stored = free[: _scratch.codec.pack(method, frame, free)]
            queued += max(len(frame), len(stored))
            upload.nbytes += len(stored)
            # Any write may be the one that creates the hash, since a full server refuses only some.
            expire = "EXPIRE", upload.temporary, _UNFINISHED_SECONDS
            pipeline.add(upload, ("HSET", upload.temporary, number, stored), expire)
        headers.append(Header.of(upload.chunk, keyspace, method, value_sum.intdigest()))
    pipeline.flush()
    return headers


def _rename_in_migrating_slot(pipeline: _Pipeline, upload: Upload) -> None:
    """While a slot migrates, RENAME needs both keys on one node, so an empty target is made."""
    name, upload.error = upload.name, None
    pipeline.add(upload, ("UNLINK", name))
    pipeline.flush()
    pipeline.add(upload, ("HSET", name, "0", ""), ("EXPIRE", name, _UNFINISHED_SECONDS))
    pipeline.flush()
    pipeline.add(upload, ("RENAME", upload.temporary, name))
    pipeline.flush()
    if upload.error:
        pipeline.add(upload, ("UNLINK", name), ("UNLINK", upload.temporary))
        pipeline.flush()
