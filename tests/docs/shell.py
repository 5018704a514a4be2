"""Run the manual's shell blocks as a reader would, and compare what they print with the page.

    from docs.shell import Shell

    with Shell({"32GiB": "64MiB", "9400": str(port)}) as shell:
        for block in code_blocks("operating/pool.md", "(?:sh|console)"):
            shell.run(block)
        assert "0 chunks" in shell.run("shmcache stats")

A block whose first line starts with `$ ` is a `console` block: each command is followed by all that
it prints, on stdout and stderr. There, `...` alone on a line stands for any number of lines, and
within a line for any text. Spacing, blank lines and whatever matches `VARYING` are not compared.
Any other block is a list of commands, whose output is not compared.

A command must succeed, unless the page shows a line of its output that starts with `error:`. A
server, such as the daemon, runs in the background with or without `&`, and the next command waits
until it is ready.

All blocks run in one bash, so variables, functions and jobs last. It has a HOME, a working folder
and a SHMCACHE_POOL of its own, and the page may call that pool `default`. Name any other pool by a
substitution that starts with `shell.pool`, and it is removed at the end too.
"""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from support import eventually

# A pattern for each command that starts a server, and one for its output once it is ready.
SERVERS = {r"\bshmcache daemon (?!--help)": r"^ready"}
VARYING = [
    r"\bpid \d+",
    r"\d+% (in )?huge pages",
    r"\b\d{4}-\d\d-\d\d(?!\d)",
    r"\d\d:\d\d:\d\d([.,]\d+)?",
    r"\b\d+(\.\d+)? (µs|ms|s)\b",
    r"\b(?=\d*[a-f])[0-9a-f]{8,}\b",
]


class Shell(contextlib.AbstractContextManager):
    """One bash. Leaving it stops every process that it started, and removes its files and pools.

    `substitutions` maps text on the page to what replaces it, in commands and shown output alike.
    `env` is added to the environment, `servers` to `SERVERS`, and `varying` to `VARYING`.
    `patience` is how many seconds one command may take.
    """

    def __init__(self, substitutions=(), *, env=(), servers=(), varying=(), patience=120):
        self.substitutions = dict(substitutions)
        self.pool = f"test-{uuid.uuid4().hex[:12]}"
        self._servers, self._varying = SERVERS | dict(servers), [*varying, *VARYING]
        self._patience, self._serials = patience, itertools.count()
        self._scratch = tempfile.TemporaryDirectory(prefix="shmcache-docs-")
        self.home = Path(self._scratch.name, "home")
        self.folder = self.home / "work"
        self.folder.mkdir(parents=True)
        private = ("SHMCACHE_", "XDG_")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(private)}
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
        variables |= {"HOME": str(self.home), "SHMCACHE_POOL": self.pool}
        variables["no_proxy"] = "localhost,127.0.0.1"
        self._bash = subprocess.Popen(
            ["bash", "--norc", "-o", "pipefail"],
            stdin=subprocess.PIPE,
            cwd=self.folder,
            env=variables | dict(env),
            text=True,
            start_new_session=True,
        )

    def run(self, block, *, check=True):
        """Run a block, and return what it printed. With `check=False`, its commands may fail."""
        printed = []
        for command, shown in _steps(self._substitute(block)):
            status, output = self._execute(command)
            report = f"$ {command}\n{output}"
            if re.search(r"^error:", shown or "", re.MULTILINE | re.IGNORECASE):
                assert status, f"the page shows an error, but the command succeeded:\n{report}"
            elif check:
                assert not status, f"the command exited with {status}:\n{report}"
            if shown is not None:
                assert self._matches(shown, output), f"{report}\nbut the page shows:\n{shown}"
            printed.append(output)
        return "".join(printed)

    def _substitute(self, text):
        """Make all the substitutions in one pass, so that none changes another's result."""
        longest_first = sorted(self.substitutions, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        return re.sub(pattern, lambda m: str(self.substitutions[m[0]]), text) if pattern else text

    def _execute(self, command):
        ready = next((r for start, r in self._servers.items() if re.search(start, command)), None)
        if ready and not re.search(r"&\s*(#.*)?$", command):
            command = re.sub(r"\s+#.*$", "", command) + " &"
        stem = Path(self._scratch.name, str(next(self._serials)))
        script, output, done = (stem.with_suffix(suffix) for suffix in (".sh", ".out", ".done"))
        script.write_text(command + "\n")
        done.touch()
        files = (shlex.quote(str(path)) for path in (script, output, done))
        line = ". {} </dev/null >{} 2>&1; echo $? $! >{}".format(*files)
        print(line, file=self._bash.stdin, flush=True)

        def wait_for(condition):
            try:
                return eventually(condition, self._patience)
            except AssertionError:
                raise AssertionError(f"timed out:\n$ {command}\n{output.read_text()}") from None

        wait_for(lambda: done.read_text() or self._bash.poll() is not None)
        assert done.read_text(), f"the shell exited:\n$ {command}\n{output.read_text()}"
        status, *job = map(int, done.read_text().split())
        if ready:

            def is_ready():
                return re.search(ready, output.read_text(), re.MULTILINE)

            wait_for(lambda: is_ready() or job[0] not in self._processes())
            status = 0 if is_ready() else 1
        return status, output.read_text()

    def _matches(self, shown, output):
        pattern = "".join(
            r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, _pieces(line))) + r"\n"
            for line in self._comparable_lines(shown)
        )
        return re.fullmatch(pattern, "".join(f"{s}\n" for s in self._comparable_lines(output)))

    def _comparable_lines(self, text):
        text = text.replace(self.pool, "default").replace(str(self.home), "~")
        for pattern in self._varying:
            text = re.sub(pattern, "*", text, flags=re.MULTILINE)
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    def _processes(self):
        """The pids of the live processes in the shell's session."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
                if int(session) == self._bash.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return found

    def __exit__(self, *_):
        # SIGTERM comes first, so that servers remove their own shared memory.
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in self._processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            with contextlib.suppress(AssertionError):
                eventually(lambda: not self._processes(), 30)
        self._bash.communicate()
        for file in Path("/dev/shm").glob(f"shmcache.{self.pool}*"):
            file.unlink(missing_ok=True)
        self._scratch.cleanup()


def _pieces(line):
    """The parts of a shown line that lie between its ellipses."""
    return [piece.strip() for piece in line.split("...")]


def _steps(block):
    """Each command of a block, with the output that is shown for it, or None in an `sh` block."""
    console, lines = block.startswith("$ "), block.splitlines()
    while lines:
        command = lines.pop(0).removeprefix("$ ")
        while not _is_complete(command):
            assert lines, f"the block ends within a command:\n{command}"
            command += "\n" + lines.pop(0)
        shown = []
        while console and lines and not lines[0].startswith("$ "):
            shown.append(lines.pop(0))
        if command.strip() and not command.startswith("#"):
            yield command, "\n".join(shown) if console else None


def _is_complete(command):
    """Whether bash would run this without asking for another line."""
    parsed = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
    return not (command.endswith("\\") or parsed.returncode or parsed.stderr)
