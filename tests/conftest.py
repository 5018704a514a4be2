import contextlib
import os
import uuid
from collections import Counter
from pathlib import Path

import pytest

import shmcache

pytest.register_assert_rewrite("paged_cases")

EXPECTED_SKIPS = Path(__file__).parent.parent / ".ci" / "expected-skips"
_unexpected_skips = []


@pytest.fixture
def pool_name():
    """A name that no pool has. Whatever gets it is removed afterwards."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    yield name
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"/dev/shm/shmcache.{name}")


@pytest.fixture
def cache(pool_name):
    """A client of a new 64 MiB pool, whose invariants must hold when the test ends."""
    with shmcache.create(pool_name, size="64MiB") as cache:
        pool = cache._pool
        yield cache
    pool.check()


def _note_skip(report):
    if report.skipped and os.environ.get("SHMCACHE_STRICT_SKIPS"):
        expected = [line for line in EXPECTED_SKIPS.read_text().splitlines() if line[:1] not in "#"]
        if not any(reason in str(report.longrepr) for reason in expected):
            _unexpected_skips.append(f"{report.nodeid}: {report.longrepr}")


pytest_runtest_logreport = pytest_collectreport = _note_skip


def pytest_terminal_summary(terminalreporter):
    """Gives each reason for a skip one line, where pytest's own summary gives one to each test."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}", yellow=True)
    for skip in _unexpected_skips:
        terminalreporter.write_line(f"unexpected skip: {skip}", red=True)


def pytest_sessionfinish(session):
    if _unexpected_skips:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
