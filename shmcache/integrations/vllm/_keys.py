"""A request's keys: a chained digest for each chunk, from which each shard group makes a key.

vLLM's own block hashes would cost nothing, but they change with `PYTHONHASHSEED` and miss an
adapter's weights. These are made only as far as they are needed, so a miss hashes one chunk.

A *tail* is the part of a chunk that a request had computed when it ended. Its digest covers just
those tokens, so a later request finds it by trying every length.
"""

from __future__ import annotations

import functools
import hashlib
import json
import struct
from typing import NamedTuple

import torch
from vllm.v1.request import Request

from shmcache._client.engine import TAIL_MARK, tenant_of

# With the shard group's four bytes a key has 32, which the pool keeps without hashing again.
_DIGEST_BYTES = 28


@functools.lru_cache(maxsize=64)
def root_digest(salt: str | None, variant: str) -> bytes:
    """The digest that a prompt's first chunk follows."""
    return hashlib.sha256(json.dumps([salt, variant]).encode()).digest()[:_DIGEST_BYTES]


def tenant_in(request: Request) -> int:
    """A caller in the engine's own process may have given any value as the salt."""
    return tenant_of(str(request.cache_salt)) if request.cache_salt else 0


class Tail(NamedTuple):
    #: The position of its end in the request.
    tokens: int
    digest: bytes


class Digests:
    """The digests of one request's chunks, which are made on demand.

    `lookahead` is how many tokens beyond a position a drafter reads to make its KV there.
    `variant` is that of the request's scope.
    """

    def __init__(self, request: Request, chunk_tokens: int, lookahead: int, variant: str) -> None:
        self._request = request
        self._chunk_tokens = chunk_tokens
        self._lookahead = lookahead
        self._root = root_digest(request.cache_salt or None, variant)
        self._digests: list[bytes] = []
        #: By chunk, the digests of its tails of 1, 2 and more tokens.
        self._tails: dict[int, list[bytes]] = {}

    @property
    def num_tokens(self) -> int:
        return int(self._request.num_tokens)

    def known_tokens(self) -> int:
        """How many tokens have KV that the request's tokens decide so far."""
        return max(0, self.num_tokens - self._lookahead)

    def known(self) -> int:
        """The same in whole chunks."""
        return self.known_tokens() // self._chunk_tokens

    def get(self, first: int, end: int) -> list[bytes]:
        """The digests of chunks `first` to `end`, or of as many of them as are known."""
        for chunk in range(len(self._digests), min(end, self.known())):
            self._digests.append(self._hash(chunk))
        return self._digests[first:end]

    def made(self, end: int) -> list[bytes]:
        """Those before `end` that are made already, as is each that was found or saved."""
        return self._digests[:end]

    def tails(self, chunk: int, most_tokens: int) -> list[bytes]:
        """The digests of a chunk's tails that end at `most_tokens` or before, shortest first."""
        begin = chunk * self._chunk_tokens
        count = min(min(most_tokens, self.known_tokens()) - begin, self._chunk_tokens - 1)
        if count > len(self._tails.get(chunk, ())):
            self._tails[chunk] = self._hash_tails(chunk, begin + 1, begin + count)
        return self._tails[chunk][:count] if count > 0 else []

    def spaced_tails(self, chunk: int, most_tokens: int, spacing: int) -> list[bytes]:
        """Like `tails`, but only those whose lengths are multiples of `spacing`."""
        begin = chunk * self._chunk_tokens
        count = min(min(most_tokens, self.known_tokens()) - begin, self._chunk_tokens - 1)
        if count < spacing:
            return []
        return self._hash_tails(chunk, begin + spacing, begin + count, spacing)

    def tail(self, tokens: int) -> Tail:
        """The tail that ends at this position, which must be known and be inside a chunk."""
        return Tail(tokens, *self._hash_tails(tokens // self._chunk_tokens, tokens, tokens))

    def _hash_tails(self, chunk: int, shortest: int, longest: int, step: int = 1) -> list[bytes]:
        """The digests of the tails that end at every `step`, from `shortest` to `longest`."""
        begin, ahead = chunk * self._chunk_tokens, self._lookahead
        tokens = self._request.all_token_ids[begin : longest + ahead]
        data, first = struct.pack(f"<{len(tokens)}i", *tokens), 4 * (shortest - 1 + ahead - begin)
        (parent,) = self.get(chunk - 1, chunk) if chunk else (self._root,)
        state = hashlib.blake2b(parent + data[:first], digest_size=_DIGEST_BYTES - len(TAIL_MARK))
        has_media, digests = self._media(begin, longest + ahead), []
        for end in range(first + 4, len(data) + 1, 4 * step):
            state.update(data[first:end])
            digest, first = state.digest(), end
            if has_media and (media := self._media(begin, begin + end // 4)):
                digest = hashlib.sha256(digest + json.dumps(media).encode()).digest()[: len(digest)]
            digests.append(TAIL_MARK + digest)
        return digests

    def _hash(self, chunk: int) -> bytes:
        request = self._request
        begin = chunk * self._chunk_tokens
        end = begin + self._chunk_tokens + self._lookahead
        parent = self._digests[-1] if chunk else self._root
        digest = hashlib.sha256(parent)
        digest.update(struct.pack(f"<{end - begin}i", *request.all_token_ids[begin:end]))
        has_extras = request.mm_features or request.prompt_embeds is not None
        if has_extras and (extras := self._media(begin, end) + self._embeddings(begin, end)):
            digest.update(json.dumps(extras).encode())
        return digest.digest()[:_DIGEST_BYTES]

    def _media(self, begin: int, end: int) -> list[object]:
        """Images and the like, whose tokens are only placeholders."""
        return [
            [item.modality, item.identifier, place.offset, place.length]
            for item in self._request.mm_features or ()
            for place in [item.mm_position]
            if place.offset < end and begin < place.offset + place.length
        ]

    def _embeddings(self, begin: int, end: int) -> list[object]:
        embeddings, is_token = self._request.prompt_embeds, self._request.prompt_is_token_ids
        if embeddings is None or begin >= len(embeddings):
            return []
        rows = embeddings[begin:end].detach().cpu().contiguous()
        content = hashlib.sha256(rows.view(torch.uint8).numpy().data).hexdigest()
        return [[content, str(rows.dtype), len(rows), is_token and is_token[begin:end]]]
