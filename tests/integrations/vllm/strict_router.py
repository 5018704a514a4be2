"""A subscriber to an engine's KV events, which is stricter than any real router."""

import msgspec
import zmq
from support import eventually
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVEventBatch

MEDIA = "GPU", "CPU", "STORAGE"


class Router:
    """Keeps the prefixes of each medium. Parents must come before children, and leave after them.

    Attributes:
        stores: For each medium, every block that was announced, with all that its event said.
    """

    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        handshakes = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._socket.connect(endpoint)
        assert handshakes.poll(60_000)
        self._socket.disable_monitor()
        handshakes.close()
        self.stores = {medium: [] for medium in MEDIA}
        self._held = {medium: {} for medium in MEDIA}  # By hash: the parent, and the whole prefix.
        self.clears = 0

    def close(self):
        self._socket.close(linger=0)

    def score(self, tokens, medium="CPU"):
        """The tokens of this prompt that the medium is believed to hold."""
        self.listen()
        held = {prefix for _, prefix in self._held[medium].values()}
        return max(n for n in range(len(tokens) + 1) if not n or tuple(tokens[:n]) in held)

    def reaches(self, prompts, scores, medium="CPU"):
        """Wait until the prompts have these scores, or those that `scores()` gives."""

        def compared():
            expected = scores() if callable(scores) else scores
            return [self.score(tokens, medium) for tokens in prompts], expected

        try:
            eventually(lambda: (pair := compared())[0] == pair[1], 30)
        except AssertionError as error:
            if "still not so" not in str(error):
                raise
            raise AssertionError("the scores are {}, not {}".format(*compared())) from None

    def listen(self):
        while self._socket.poll(0):
            *_, payload = self._socket.recv_multipart()
            for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
                if isinstance(event, AllBlocksCleared):
                    self._held, self.clears = {medium: {} for medium in MEDIA}, self.clears + 1
                elif event.group_idx == 0:
                    (self._remove if isinstance(event, BlockRemoved) else self._store)(event)

    def _remove(self, event):
        held = self._held[event.medium]
        for block in event.block_hashes:
            if held.pop(block, None) and event.medium != "GPU":
                assert all(parent != block for parent, _ in held.values()), "a child was left"

    def _store(self, event):
        held, size, parent = self._held[event.medium], event.block_size, event.parent_block_hash
        if event.medium != "GPU":
            assert parent is None or parent in held, "a child came before its parent"
            assert held.keys().isdisjoint(event.block_hashes), "a block was announced twice"
            assert len(event.token_ids) == size * len(event.block_hashes)
        prefix = held.get(parent, (None, ()))[1]
        for index, block in enumerate(event.block_hashes):
            tokens = tuple(event.token_ids[index * size : (index + 1) * size])
            held[block] = parent, (prefix := prefix + tokens)
            fields = msgspec.structs.asdict(event) | {"medium": None, "token_ids": tokens}
            fields |= {"block_hashes": block, "parent_block_hash": parent}
            for name in ("extra_keys", "lookahead_token_ids"):
                fields[name] = fields[name] and fields[name][index]
            self.stores[event.medium].append(fields)
            parent = block
