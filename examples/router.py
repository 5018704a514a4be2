"""Runs `vllm-router` on loopback, for the examples and their tests."""

import contextlib
import subprocess
import sys
import tempfile
import time

from serving import complete, free_port


@contextlib.contextmanager
def router(*flags, timeout=300):
    """Yields the router's URL, once a request has passed through it."""
    port = free_port()
    command = [sys.executable, "-m", "vllm_router.launch_router", *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + timeout
            while not _answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{log.read()[-6000:]}\nerror: vllm-router did not start")
                time.sleep(0.5)
            yield url
        finally:
            process.kill()


def _answers(url):
    with contextlib.suppress(OSError):
        return complete(url, "Hello", max_tokens=2)
