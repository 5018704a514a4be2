"""Controls for tests that run on the stand-in for CUDA. README.md says what it enforces.

A call is named as in the driver's API, without its version: `cuMemHostRegister`. That name also
covers the runtime's call of the same kind, here `cudaHostRegister`.
"""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator

driver = ctypes.CDLL("libcuda.so.1")
driver.stand_in_configure.restype = ctypes.c_bool
driver.stand_in_counts.restype = driver.stand_in_take_violations.restype = ctypes.c_char_p


def configure(**settings: int | str) -> None:
    """Change the settings that README.md lists, such as `seed`, until the next `reset`."""
    text = " ".join(
        f"{key}={int(value) if isinstance(value, bool) else value}"
        for key, value in settings.items()
    )
    if not driver.stand_in_configure(text.encode()):
        raise ValueError(f"the CUDA stand-in has no such setting: {text}")


def reset() -> None:
    """Go back to the settings in the environment, and let a device that faulted work again."""
    driver.stand_in_reset()


def fail(call: str, error: int = 999, *, after: int = 0, times: int = -1) -> None:
    """Once `after` of these calls have passed, `times` of them (-1 is all) return `error`."""
    configure(fail=f"{call}:{after}:{times}:{error}")


def corrupt(call: str, *, after: int = 0, times: int = -1) -> None:
    """Each such copy or kernel launch succeeds, and gets one byte wrong."""
    configure(corrupt=f"{call}:{after}:{times}")


def fault(call: str, *, after: int = 0) -> None:
    """Such a copy or launch is accepted, and faults the device when it runs."""
    configure(fault=f"{call}:{after}")


@contextlib.contextmanager
def held(stream: int | None = None) -> Iterator[None]:
    """No work runs on the stream with this handle, or on any stream: queries say "not ready"."""

    def hold(value: bool) -> None:
        if stream is None:
            configure(hold=value)
        elif error := driver.stand_in_hold(ctypes.c_void_p(stream), value):
            raise RuntimeError(f"cannot hold stream {stream:#x}: CUDA error {error}")

    hold(True)
    try:
        yield
    finally:
        hold(False)


def counts() -> Counter[str]:
    """How often this process has made each call, and the totals that README.md lists."""
    lines = driver.stand_in_counts().decode().splitlines()
    return Counter({name: int(number) for name, number in map(str.split, lines)})


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields a counter, which holds the block's calls once the block has ended."""
    before, result = counts(), Counter[str]()
    yield result
    result.update(counts() - before)


def take_violations() -> list[str]:
    """The broken rules since the last call. A test that leaves any behind fails."""
    return driver.stand_in_take_violations().decode().splitlines()
