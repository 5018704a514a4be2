"""The API against a dictionary, with the checker run after every step."""

import uuid

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import shmcache
from shmcache import PutResult

KEYS = st.sampled_from([b"a", b"a\0", b"b", "é", b"k" * 32, b"k" * 33, b"k" * 4096, b"c", b"d"])
SPACES = st.sampled_from(["one", "two"])
MIB = 1 << 20


class Roomy(RuleBasedStateMachine):
    """Nothing ever needs evicting, so no miss and no refusal for room is allowed."""

    sizes = (0, 1, 4096, 4097, 70_000)
    may_evict = False

    def __init__(self):
        super().__init__()
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.caches = {
            space: shmcache.create(self.name, size=16 * MIB, namespace=space)
            for space in ("one", "two")
        }
        shmcache.destroy(self.name)
        self.stored, self.writing, self.pins, self.reservations = {}, {}, [], []
        self.serial = 0

    def teardown(self):
        for cache in self.caches.values():
            cache.close()

    def fresh_value(self, choice):
        self.serial += 1
        size = self.sizes[choice % len(self.sizes)]
        return (self.serial.to_bytes(4, "little") * (size // 4 + 1))[:size]

    def expected(self, space, key, parent):
        def claimed(key):
            return (space, key) in self.stored or (space, key) in self.writing

        if claimed(key):
            return PutResult.EXISTS
        return PutResult.STORED if parent is None or claimed(parent) else PutResult.NO_PARENT

    def agrees(self, result, expected):
        return result is expected or (self.may_evict and result is PutResult.FULL)

    @rule(space=SPACES, key=KEYS, parent=st.none() | KEYS, choice=st.integers(0, 9))
    def put(self, space, key, parent, choice):
        value, expected = self.fresh_value(choice), self.expected(space, key, parent)
        result = self.caches[space].put(key, value, parent=parent)
        assert self.agrees(result, expected)
        if result is PutResult.STORED:
            self.stored[space, key] = value

    @rule(space=SPACES, keys=st.lists(KEYS, max_size=4, unique=True), choice=st.integers(0, 9))
    def put_prefix(self, space, keys, choice):
        cache = self.caches[space]
        values = [self.fresh_value(choice) for _ in keys]
        count = cache.put_prefix(keys, values)
        assert count == len(keys) or self.may_evict
        for key, value in zip(keys, values, strict=True):
            absent = self.expected(space, key, None) is PutResult.STORED
            if (absent and not self.may_evict) or (self.may_evict and cache.get(key) == value):
                self.stored[space, key] = value

    @rule(space=SPACES, key=KEYS, parent=st.none() | KEYS, choice=st.integers(0, 9))
    def reserve(self, space, key, parent, choice):
        value, expected = self.fresh_value(choice), self.expected(space, key, parent)
        try:
            reservation = self.caches[space].reserve(key, len(value), parent=parent)
        except shmcache.PutRefused as refusal:
            assert self.agrees(refusal.result, expected)
            return
        assert expected is PutResult.STORED
        reservation.data[:] = value
        self.writing[space, key] = reservation
        self.reservations.append((space, key, value, reservation))

    @precondition(lambda self: self.reservations)
    @rule(commit=st.booleans(), choice=st.integers(0, 9))
    def finish(self, commit, choice):
        space, key, value, reservation = self.reservations.pop(choice % len(self.reservations))
        current = self.writing.get((space, key)) is reservation
        if current:
            del self.writing[space, key]
        if not commit:
            reservation.abort()
        elif reservation.commit():
            assert current
            self.stored[space, key] = value
        else:
            assert not current

    @rule(space=SPACES, key=KEYS)
    def pin(self, space, key):
        if (space, key) in self.stored:
            self.pins.append((self.caches[space].pin(key), self.stored[space, key]))
        else:
            with pytest.raises(KeyError):
                self.caches[space].pin(key)

    @precondition(lambda self: self.pins)
    @rule()
    def release(self):
        pin, value = self.pins.pop(0)
        assert bytes(pin.data) == value
        pin.release()

    @rule(space=SPACES, key=KEYS)
    def read(self, space, key):
        value = self.stored.get((space, key))
        assert self.caches[space].get(key) == value
        out = bytearray(len(value or b""))
        assert self.caches[space].get_into(key, out) == (value is not None)
        assert out == (value or b"")

    @rule(space=SPACES, keys=st.lists(KEYS, max_size=5))
    def lookup(self, space, keys):
        present = [(space, key) in self.stored for key in keys]
        assert self.caches[space].lookup(keys) == [*present, False].index(False)

    @rule(space=SPACES, key=KEYS)
    def delete(self, space, key):
        assert self.caches[space].delete(key) == (self.stored.pop((space, key), None) is not None)

    @rule(space=SPACES)
    def clear(self, space):
        self.caches[space].clear()
        self.stored = {at: value for at, value in self.stored.items() if at[0] != space}
        self.writing = {at: value for at, value in self.writing.items() if at[0] != space}

    @invariant()
    def pool_is_sound_and_agrees(self):
        self.caches["one"]._pool.check()
        missing = [(space, key) for space, key in self.stored if key not in self.caches[space]]
        assert self.may_evict or not missing
        for at in missing:
            del self.stored[at]
        stats = self.caches["one"].stats()
        assert stats.chunks == len(self.stored)
        assert sum(client.pins for client in stats.clients) == len(self.pins)


class Tight(Roomy):
    """A few chunks fill the pool. It may miss, but never gives other bytes."""

    sizes = (MIB, 2 * MIB + 1, 2 * MIB + 1, 3 * MIB, 5 * MIB)
    may_evict = True


_QUICK = settings(
    max_examples=40, stateful_step_count=60, deadline=None, derandomize=True, database=None
)
TestRoomyPool, TestTightPool = Roomy.TestCase, Tight.TestCase
TestRoomyPool.settings = TestTightPool.settings = _QUICK
