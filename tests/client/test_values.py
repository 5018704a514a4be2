"""Buffers, arrays, tensors and lists of them."""

import array

import numpy as np
import pytest

from shmcache import Spans


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, lambda b: array.array("H", b)])
def test_any_buffer_goes_in_and_out(cache, form):
    cache.put("key", form(b"abcdef"))
    out = array.array("H", [0, 0, 0])
    assert cache.get_into("key", out)
    assert out.tobytes() == cache.get("key") == b"abcdef"


def test_empty_value_is_not_a_miss(cache):
    cache.put("key", b"")
    assert cache.get("key") == b""
    assert cache.get_into("key", bytearray())


ARRAYS = {
    "six dimensions": np.arange(64, dtype=np.float16).reshape((2,) * 6),
    "no dimension": np.array(7, np.int64),
    "no element": np.zeros((3, 0), np.float32),
    "transposed": np.arange(12, dtype=np.int32).reshape(3, 4).T,
    "reversed": np.arange(12, dtype=np.uint8)[::-2],
    "big-endian": np.arange(4, dtype=">u4"),
    "bool": np.array([True, False]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_array_keeps_its_dtype_and_shape(cache, name):
    value = ARRAYS[name]
    cache.put("key", value)
    out = np.zeros_like(value)
    assert cache.get_into("key", out)
    with cache.pin("key") as pin:
        for result in (out, pin.numpy()):
            np.testing.assert_array_equal(result, value, strict=True)
        assert not pin.numpy().flags.writeable


def test_strided_destination_is_filled_and_its_gaps_are_not(cache):
    cache.put("key", np.array([1, 2, 3], np.int16))
    out = np.full(6, -1, np.int16)
    assert cache.get_into("key", out[::2])
    assert out.tolist() == [1, -1, 2, -1, 3, -1]


def test_list_is_gathered_and_scattered(cache):
    cache.put("key", [b"ab", np.frombuffer(b"cdefgh", np.uint8)[::2], bytearray(b"i")])
    parts = [bytearray(1), bytearray(0), np.zeros(5, np.uint8)]
    assert cache.get_into("key", parts)
    assert [bytes(part) for part in parts] == [b"a", b"", b"bcegi"]


def test_spans_name_pages_by_address(cache):
    pages = np.arange(40, dtype=np.uint8).reshape(4, 10)
    address = pages.ctypes.data
    cache.put("key", Spans([address + 30, address + 10], 10, owner=pages))
    assert cache.get("key") == pages[[3, 1]].tobytes()
    assert cache.get_into("key", Spans([address], [20], owner=pages))
    assert pages[:, 0].tolist() == [30, 10, 20, 30]


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (np.zeros(5, np.float32), "size is 16 bytes, but the destination's is 20"),
        (bytearray(15), "size is 16 bytes"),
        (np.zeros(4, np.int32), "dtype is float32, but the destination's is int32"),
        ([np.zeros(2, np.int32), np.zeros(2, np.int32)], "dtype is float32"),
    ],
)
def test_wrong_destination_is_an_error_that_leaves_no_pin(cache, out, cause):
    cache.put("key", np.ones(4, np.float32))
    with pytest.raises(ValueError, match=cause):
        cache.get_into("key", out)
    with pytest.raises(ValueError, match=cause):
        cache.get_prefix(["key"], [out])
    assert cache.stats().bytes.pinned == 0


@pytest.mark.parametrize("out", [b"1234", np.frombuffer(b"1234", np.uint8), [b"12", bytearray(2)]])
def test_read_only_destination_is_never_written(cache, out):
    cache.put("key", b"abcd")
    with pytest.raises(TypeError, match="read-only"):
        cache.get_into("key", out)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("text", TypeError),
        (None, TypeError),
        ([1, 2], TypeError),
        ([[b"nested"]], TypeError),
        (np.array([object()]), TypeError),
        (np.zeros((1,) * 7), ValueError),
    ],
)
def test_what_cannot_be_stored_takes_no_room(cache, value, error):
    with pytest.raises(error):
        cache.put("key", value)
    with pytest.raises(error):
        cache.put_prefix(["a", "b"], [b"good", value])
    stats = cache.stats()
    assert stats.bytes.free == stats.capacity_bytes


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
@pytest.mark.parametrize("strided", [False, True])
def test_tensor_keeps_its_dtype_and_shape(cache, name, strided):
    torch = pytest.importorskip("torch")
    value = torch.arange(24.0).reshape(2, 3, 4).to(getattr(torch, name))
    out = torch.zeros_like(value)
    if strided:
        value, out = value.transpose(0, 2), out.transpose(0, 2)
    cache.put("key", value)
    assert cache.get_into("key", out)
    with cache.pin("key") as pin:
        for result in (out, pin.tensor()):
            assert (result.dtype, result.shape) == (value.dtype, value.shape)
            assert torch.equal(result.float(), value.float())


def test_tensors_and_arrays_agree_on_dtypes(cache):
    torch = pytest.importorskip("torch")
    cache.put("half", torch.ones(4, dtype=torch.float16, requires_grad=True))
    assert cache.get_into("half", out := np.zeros(4, np.float16))
    assert out.tolist() == [1] * 4
    with pytest.raises(ValueError, match="bfloat16"):
        cache.get_into("half", torch.zeros(4, dtype=torch.bfloat16))
    cache.put("brain", torch.ones(4, dtype=torch.bfloat16))
    with cache.pin("brain") as pin, pytest.raises(TypeError, match="use .tensor"):
        pin.numpy()
