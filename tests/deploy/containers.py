"""Containers under systemd-nspawn, each with its own namespaces, boot id and memory limit."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

from support import eventually

BUILT = Path(__file__).parents[2] / "build/containers"
IMAGE = BUILT / "root"
BASE = Path(os.environ["CONTAINER_BASE"])
PATIENCE = 120

# A long-lived client. Each line that it reads is `put NAME` or `count NAME`, for 32 chunks.
# Like an engine, it attaches again when the pool has been replaced.
CLIENT = """
import random, sys, shmcache
cache = shmcache.attach()
for line in sys.stdin:
    if cache.replaced():
        cache.close()
        cache = shmcache.attach()
    verb, name = line.split()
    found = 0
    for key in (f"{name}/{number}" for number in range(32)):
        value = random.Random(key).randbytes(1 << 20)
        if verb == "put":
            cache.put(key, value)
        got = cache.get(key)
        assert got is None or bytes(got) == value
        found += got is not None
    print("found", found, flush=True)
"""

# Runs its arguments only in the namespaces that $0 lists, and under a root that nspawn has made.
ONLY_INSIDE = """
test "$(readlink /proc/self/ns/pid /proc/self/ns/mnt /proc/self/ns/user)" = "$0"
test -e /run/host/container-manager
exec "$@"
"""


def _cgroups_below_ours():
    """A new name below this process's cgroup in each hierarchy. nspawn then sees no other."""
    name, top = f"shmcache-test-{uuid.uuid4().hex[:12]}", Path("/sys/fs/cgroup")
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_2 = "unified" if len(lines) > 1 else ""
    return [
        top / (kind.removeprefix("name=") or version_2) / own.lstrip("/") / name
        for _, kind, own in lines
    ]


def _set_up_cgroup(folder, memory):
    """Only cgroup v1 gets the limit. In v2, it would need a change to this process's cgroup."""
    if (folder / "memory.limit_in_bytes").exists():
        (folder / "memory.limit_in_bytes").write_text(str(memory))
    if (folder / "cpuset.mem_exclusive").exists():  # A cpuset of v1 starts with no CPU.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (folder / name).write_text((folder.parent / name).read_text())


def _namespaces(pid):
    return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("pid", "mnt", "user")]


def _remove_cgroup(folder):
    with contextlib.suppress(OSError):  # It is busy until its last process has gone.
        for path, _, _ in os.walk(folder, topdown=False):
            os.rmdir(path)
    return not folder.exists()


class Container(contextlib.ExitStack):
    """Runs nspawn with `arguments`, and no network but its own loopback."""

    def __init__(self, root, *arguments, memory):
        super().__init__()
        self._output = Path(self.enter_context(tempfile.TemporaryDirectory()), "output")
        cgroups = _cgroups_below_ours()
        for folder in cgroups:
            folder.mkdir()
            self.callback(eventually, lambda folder=folder: _remove_cgroup(folder), PATIENCE)
            _set_up_cgroup(folder, memory)
        joins = "".join(f"echo $$ >{folder}/cgroup.procs; " for folder in cgroups)
        # nspawn keeps its state in /run, so it gets one that ends with it.
        script = joins + 'mount -t tmpfs tmpfs /run; exec systemd-nspawn "$@"'
        flags = ["--quiet", "--register=no", "--keep-unit", "--private-network", "--console=pipe"]
        flags += ["--resolv-conf=off", "--timezone=off", "--link-journal=no", "--machine=test"]
        # Users keep their numbers, but root has its capabilities only inside the container.
        flags += ["--private-users=identity", "--private-users-ownership=off"]
        with self._output.open("w") as output:
            self._nspawn = subprocess.Popen(
                ["unshare", "--mount", "sh", "-ec", script, "sh", *flags, "-D", root, *arguments],
                env=os.environ | {"SYSTEMD_NSPAWN_LOCK": "0"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
            )
        self.enter_context(self._nspawn)
        self.callback(self.stop, signal.SIGKILL)

    @property
    def output(self):
        return self._output.read_text()

    def _first_process(self):
        """The pid and the namespaces of the container's PID 1, or None once nspawn has ended.

        nspawn also has helpers, which are in this machine's namespaces, and its PID 1 sees this
        machine's files until it has been set up. Neither counts.
        """
        ours, nspawn, found = _namespaces("self"), self._nspawn.pid, []

        def look():
            with contextlib.suppress(OSError):  # A process may end at any moment.
                for pid in Path(f"/proc/{nspawn}/task/{nspawn}/children").read_text().split():
                    status = Path(f"/proc/{pid}/status").read_text()
                    if (
                        re.search(rf"(?m)^NSpid:.*\t{pid}\t1$", status)
                        and not os.path.samefile(f"/proc/{pid}/root", "/")
                        and Path(f"/proc/{pid}/exe").readlink().name != "systemd-nspawn"
                        and set(theirs := _namespaces(pid)).isdisjoint(ours)
                    ):
                        found.append((int(pid), theirs))
            return found

        eventually(lambda: self._nspawn.poll() is not None or look(), PATIENCE)
        return found[0] if found else None

    def wait(self):
        return self._nspawn.wait(PATIENCE)

    def stop(self, number=signal.SIGTERM):
        """Signals the container's first process, and returns nspawn's exit status."""
        if first := self._first_process():
            pid, namespaces = first
            # A signal through this descriptor cannot reach another process that has got the pid.
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                process = os.pidfd_open(pid)
                self.callback(os.close, process)
                if _namespaces(pid) == namespaces:
                    signal.pidfd_send_signal(process, number)
        return self.wait()

    def line_with(self, text, after=0):
        """Waits for a line of output that has `text`, beyond the first `after` characters."""

        def found():
            ended = self._nspawn.poll() is not None
            lines = self.output[after:].split("\n")[:-1]
            line = next((line for line in lines if text in line), None)
            assert line or not ended, self.output
            return line

        return eventually(found, PATIENCE)

    def ask(self, request):
        """How many chunks CLIENT has after this request."""
        seen = len(self.output)
        print(request, file=self._nspawn.stdin, flush=True)
        return int(self.line_with("found", seen).split()[1])

    def enter(self, *command, **options):
        """Starts a command as root in the container's namespaces."""
        first = self._first_process()
        assert first, self.output
        pid, namespaces = first
        enter = ["nsenter", f"--target={pid}", "--all", "--root", "--wd"]
        enter += ["env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]
        enter += ["sh", "-ec", ONLY_INSIDE, "\n".join(namespaces)]
        return subprocess.Popen([*enter, *command], text=True, **options)

    def shell(self, script, succeeds=True):
        """The output of a script that runs as root in the container."""
        with self.enter(
            "sh", "-ec", script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as sh:
            output = sh.communicate(timeout=PATIENCE)[0]
        assert (sh.returncode == 0) == succeeds, output
        return output
