"""What the examples share: a daemon, `vllm serve` on loopback, and a client for it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Answer:
    text: str
    prompt_tokens: list
    tokens: list
    cached_tokens: int
    first_token_seconds: float


@contextlib.contextmanager
def daemon(pool, size):
    command = [sys.executable, "-m", "shmcache", "daemon", "--pool", pool, "--size", size, "--rm"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not any("ready" in line for line in process.stdout):
                log.seek(0)
                sys.exit(f"{log.read()}error: the daemon did not start")
            yield process
        finally:
            process.terminate()
            process.communicate()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _post(url, body):
    data = b"" if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    return _HTTP.open(request, timeout=900)


def complete(url, prompt, max_tokens=16):
    """The greedy completion from the server or router at `url`."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"return_token_ids": True}
    began, first, events = time.perf_counter(), None, []
    with _post(f"{url}/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - began
                events.append(json.loads(line.removeprefix(b"data: ")))
    choices = [choice for event in events for choice in event["choices"]]
    return Answer(
        "".join(choice["text"] for choice in choices),
        choices[0]["prompt_token_ids"],
        [token for choice in choices for token in choice["token_ids"] or ()],
        (events[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        first,
    )


class Server(contextlib.AbstractContextManager):
    """One `vllm serve` on loopback. With `pool=None` it has no connector.

    `settings` are the connector's. `flags` come last, so they override the ones here.
    """

    def __init__(
        self, model, pool, *, kv_bytes=256 << 20, settings=None, flags=(), environment=None
    ):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("vllm"), "serve", model]
        command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
        # In float32 the output is exactly that of a run with no cache. The rest keeps it small.
        command += ["--dtype=float32", "--enforce-eager", "--max-model-len=2560"]
        command += ["--max-num-seqs=4", f"--kv-cache-memory-bytes={kv_bytes}"]
        command += ["--gpu-memory-utilization=0.1"]
        if pool:
            transfer = {
                "kv_connector": "ShmCacheConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"pool": pool, **(settings or {})},
            }
            command += ["--kv-transfer-config", json.dumps(transfer)]
        variables = {
            "PYTHONHASHSEED": str(port),  # engines need not agree on it
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # on a CPU, one process fewer to start
        }
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            [*command, *flags],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | variables | (environment or {}),
            start_new_session=True,
        )

    def wait(self, timeout=900):
        deadline = time.monotonic() + timeout
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.get("/health")
                self.complete("Hello", max_tokens=2)  # the first request pays for lazy set-up
                return self
            time.sleep(0.5)
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-6000:]}\nerror: vLLM did not start; its log ends as above")

    def get(self, path):
        with _HTTP.open(self.url + path, timeout=60) as response:
            return response.read().decode()

    def post(self, path, body=None):
        with _post(self.url + path, body) as response:
            return response.read().decode()

    def complete(self, prompt, max_tokens=16):
        return complete(self.url, prompt, max_tokens)

    def kill(self):
        """SIGKILL, sparing only Python's resource tracker, which removes vLLM's own files."""
        import psutil  # comes with vLLM

        if self._process.poll() is None:
            server = psutil.Process(self._process.pid)
            for process in [server, *server.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
            self._process.wait()

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self.kill()
        self._log.close()
