"""Making keys from tokens, and packing keys for the pool."""

from __future__ import annotations

import array
import hashlib
import operator
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmcache._pool.extension import pack_short_keys

#: A chunk's name within its namespace: 1 to 4,096 bytes. A str stands for its UTF-8.
Key = bytes | str

MAX_KEY = 4096
HELD = 32  # the pool holds a key of up to this many bytes as it is, and a longer one as a digest
DIGEST = 255  # the length that marks a digest
PACKED_KEY_BYTES = 34  # sizeof(shmc_key)
#: A key of 32 bytes that begins so is a tail's, which no tier takes. See src_c/table/index.h.
TAIL_MARK = b"\xff\xfetail\x00\x01"
_PACKED_KEY = struct.Struct(f"B{PACKED_KEY_BYTES - 1}s")


def prefix_keys(
    token_ids: Iterable[int], chunk_tokens: int = 256, *, salt: bytes = b""
) -> list[bytes]:
    """Return one 32-byte key for each full chunk of a prompt.

    Each key covers the salt and all the tokens up to the end of its chunk, so two prompts share
    keys exactly as far as they share tokens. The keys are the same in every process and release.

    Args:
        token_ids: One prompt, as a list, an array or a tensor of integers below 2**32.
        chunk_tokens: The number of tokens in a chunk. A partial last chunk gets no key.
        salt: Bytes that keep otherwise equal prompts apart, such as a tenant's name.

    Raises:
        TypeError: The tokens are not integers, or the salt is not bytes.
        ValueError: A token or `chunk_tokens` is out of range, or the tokens are a batch.

    Example:
        >>> len(prefix_keys(range(1100), chunk_tokens=256))
        4
    """
    chunk_tokens = operator.index(chunk_tokens)
    if not 0 < chunk_tokens < 2**32:
        raise ValueError(f"chunk_tokens must be a positive number, not {chunk_tokens}")
    if not isinstance(salt, bytes | bytearray):
        raise TypeError(f"salt must be bytes, not {type(salt).__name__}")
    data, step = _token_bytes(token_ids), 4 * chunk_tokens
    key = hashlib.sha256(b"shmcache prefix 1" + struct.pack("<I", chunk_tokens) + salt).digest()
    keys = []
    for start in range(0, len(data) - step + 1, step):
        key = hashlib.sha256(key + data[start : start + step]).digest()
        keys.append(key)
    return keys


def _token_bytes(token_ids: Any) -> bytes:
    """Return each id as four little-endian bytes. Both supported architectures use that order."""
    out_of_range = ValueError("token ids must be from 0 to 2**32 - 1")
    if isinstance(token_ids, str | bytes | bytearray):
        raise TypeError("token_ids must be a sequence of integers: tokenize the text first")
    if hasattr(token_ids, "ndim"):
        if token_ids.ndim != 1:
            raise ValueError(f"token_ids must be one prompt, not of shape {tuple(token_ids.shape)}")
        ids = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"token ids must be integers, not {ids.dtype}")
        if ids.size and (int(ids.min()) < 0 or int(ids.max()) >= 2**32):
            raise out_of_range
        return ids.astype("<u4").tobytes()
    try:
        return array.array("I", token_ids).tobytes()
    except OverflowError:
        raise out_of_range from None
    except TypeError as error:
        raise TypeError(f"token_ids must be a sequence of integers: {error}") from None


def held_form(key: Key) -> tuple[bytes, int]:
    """Return the bytes and the length by which the pool knows a key."""
    if isinstance(key, str):
        key = key.encode()
    elif not isinstance(key, bytes | bytearray):
        raise TypeError(f"a key must be bytes or str, not {type(key).__name__}")
    if not 0 < len(key) <= MAX_KEY:
        raise ValueError(f"a key must be 1 to {MAX_KEY} bytes, not {len(key)}")
    if len(key) > HELD:
        return hashlib.sha256(key).digest(), DIGEST
    return bytes(key), len(key)


def pack_keys(keys: Iterable[Key]) -> bytes:
    """Return the keys as an array of shmc_key."""
    if (packed := pack_short_keys(keys)) is not None:
        return packed
    _require_many(keys)
    return b"".join([_PACKED_KEY.pack(length, held) for held, length in map(held_form, keys)])


def list_keys(keys: Iterable[Key]) -> list[Key]:
    """Return the keys as a list. An iterator may yield one bytearray again and again."""
    if type(keys) is list:
        return keys
    _require_many(keys)
    return [bytes(key) if isinstance(key, bytearray) else key for key in keys]


def _require_many(keys: object) -> None:
    if isinstance(keys, str | bytes):
        raise TypeError("expected a list of keys, not one key")
