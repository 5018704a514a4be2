"""The C, cross-compiled and run under qemu-user.

This shows that the layout and the logic hold there. The emulator keeps the host's order of memory
accesses, so it does not show that the fences are enough.
"""

from programs import build, need, run


def emulate(name, *arguments):
    need("qemu-aarch64")
    return run("qemu-aarch64", build(name, "arm64"), *arguments)


def test_pool_on_arm64():
    assert min(emulate("threads", 10_000).values()) > 1000


def test_copy_loops_on_arm64():
    assert emulate("copies")["copies"] >= 48


def test_damaged_pools_on_arm64():
    assert sum(emulate("fuzz", 0, 300).values()) == 300
