"""The C can be read from the bottom up: no file calls, however indirectly, back into itself."""

import graphlib

import pytest
from programs import COMMON, SOURCES, call, need, pool_sources


def calls_between_files(folder):
    """For each file, the files whose functions it uses, as the linker sees them."""
    definers, uses = {}, {}
    for source in (path for path in pool_sources() if path.suffix == ".c"):
        name = str(source.relative_to(SOURCES))
        call("gcc", *COMMON, "-DSHMC_DEBUG", "-c", source, "-o", folder / "file.o")
        symbols = [line.split()[:2] for line in call("nm", "-gP", folder / "file.o").splitlines()]
        uses[name] = [symbol for symbol, kind in symbols if kind == "U"]
        definers |= {symbol: name for symbol, kind in symbols if kind != "U"}
    return {
        name: {definers[symbol] for symbol in symbols if symbol in definers}
        for name, symbols in uses.items()
    }


def test_no_file_is_in_a_call_cycle(tmp_path):
    need("gcc")
    graph = calls_between_files(tmp_path)
    assert "table/entry.c" in graph["api/read.c"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        pytest.fail(f"a call cycle: {' -> '.join(reversed(cycle.args[1]))}")
