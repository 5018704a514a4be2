"""The runner of the manual's blocks notices when a page is wrong."""

from pathlib import Path

import pytest
from docs.shell import Shell


@pytest.fixture
def shell():
    with Shell({"8GiB": "16MiB"}) as shell:
        yield shell


def test_state_lasts_and_commands_may_span_lines(shell):
    shell.run("greet() {\n  echo hello \\\n    $1\n}\n\n# A comment.\ncat >name <<END\nyou\nEND\n")
    assert shell.run("$ greet $(cat name)\nhello you\n") == "hello you\n"


@pytest.mark.parametrize(
    "block",
    [
        "$ seq 5\n1\n...\n5\n",
        "$ echo one two three\none ... three\n",
        "$ echo pid $$ took 0.31 s\npid 7 took 12 ms\n",
        "$ echo $SHMCACHE_POOL 8GiB\ndefault 8GiB\n",
        "$ shmcache stats\nerror: ...\n...\n",
    ],
)
def test_a_true_page_passes(shell, block):
    shell.run(block)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("$ seq 3\n1\n3\n", "but the page shows"),
        ("$ seq 3\n", "but the page shows"),
        ("$ echo 512 tokens\n256 tokens\n", "but the page shows"),
        ("$ echo error: none\nerror: none\n", "succeeded"),
        ("false\ntrue\n", "exited with 1"),
        ("false | cat\n", "exited with 1"),
        ("shmcache daemon --size 1 &\n", "exited with 1"),
        ("echo 'open\n", "ends within a command"),
        ("exit\n", "the shell exited"),
    ],
)
def test_a_false_page_fails(shell, block, complaint):
    with pytest.raises(AssertionError, match=complaint):
        shell.run(block)


@pytest.mark.parametrize("ending", ["", " &", "  # A comment.", " &  # A comment."])
def test_a_daemon_is_waited_for_and_nothing_is_left(ending):
    with Shell() as shell:
        shell.run(f"shmcache daemon --size 16MiB{ending}\nshmcache check\n")
        command_line = Path("/proc", shell.run("echo $!").strip(), "cmdline")
        assert b"daemon" in command_line.read_bytes()
    assert not command_line.exists() or not command_line.read_bytes()
    assert not Path(f"/dev/shm/shmcache.{shell.pool}").exists()
    assert not shell.home.exists()
