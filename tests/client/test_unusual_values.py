"""Values whose memory is not what their shape says, or that take time to come."""

import pytest

torch = pytest.importorskip("torch")


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise AssertionError("nothing can be computed on it")


def shrunk(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (1024,)),
        lambda: shrunk(torch.ones(1024), 0),
        lambda: shrunk(torch.ones(1024), 4092),
        lambda: shrunk(torch.ones(2048)[1024:], 0),
        lambda: shrunk(torch.ones(2048)[::2], 4096),
    ],
    ids=["wrapper", "freed", "shrunk", "slice of freed", "strided over shrunk"],
)
def test_a_tensor_without_its_memory_is_refused(cache, make):
    assert cache.put("stored", torch.ones(1024))
    for call in (
        lambda: cache.put("key", make()),
        lambda: cache.put("key", [make()]),
        lambda: cache.put_prefix(["key"], [make()]),
        lambda: cache.get_into("stored", make()),
        lambda: cache.get_prefix(["stored"], [make()]),
    ):
        with pytest.raises(TypeError, match="holds data"):
            call()
    assert "key" not in cache


def test_a_tensor_that_repeats_one_element_has_all_its_memory(cache):
    assert cache.put("key", torch.full((1,), 7, dtype=torch.uint8).expand(5, 3))
    assert cache.get("key") == b"\x07" * 15


def test_a_clear_while_the_values_are_being_made_hides_them(cache):
    def values():
        yield b"old"
        cache.clear()

    assert cache.put_prefix(["key"], values()) == 0
    assert "key" not in cache


def test_a_clear_while_a_value_is_being_gathered_hides_it(cache):
    class Parts(list):
        def __iter__(self):
            cache.clear()
            return super().__iter__()

    assert not cache.put("key", Parts([b"old"]))
    assert "key" not in cache
