import collections

import pytest


@pytest.fixture
def tally(record_property):
    """Adds figures to a line of the summary."""
    return lambda line, figures: record_property("tally", (line, figures))


def pytest_terminal_summary(terminalreporter):
    lines = collections.defaultdict(collections.Counter)
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            if name == "tally":
                lines[value[0]].update(value[1])
    for line, figures in sorted(lines.items()):
        counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in figures.items())
        terminalreporter.write_line(f"{line}: {counts}")
