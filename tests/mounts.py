"""Small file systems, in a mount namespace that nothing else on the machine can see."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

IS_ROOT = os.geteuid() == 0


class Namespace:
    """`prefix` runs a command inside it."""

    def __init__(self, pid):
        self._pid = pid
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        self.prefix = ["nsenter", f"--target={pid}", "--mount", f"--wd={Path.cwd()}", *user]

    def mount(self, folder, options, kind="tmpfs"):
        command = [*self.prefix, "mount", "-t", kind, "-o", options, kind, str(folder)]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip(f"this machine allows no private mount of {kind} with {options}")

    def path(self, inside):
        """How this process reaches a path inside it."""
        return Path(f"/proc/{self._pid}/root{inside}")


@contextlib.contextmanager
def mount_namespace():
    user = [] if IS_ROOT else ["--map-root-user"]
    command = ["unshare", "--mount", "--propagation=private", *user, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no private mount namespace")
        yield Namespace(holder.pid)
