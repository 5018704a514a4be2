"""Two `vllm serve` processes share KV through one pool.

A long prompt goes to the first engine, then to the second, then to the first again after it has
been killed and restarted. Run it where vLLM and shmcache are installed:

    python examples/two_engines.py [MODEL]

With no GPU, `make example-vllm` builds vLLM for the CPU and runs it. Everything that it starts,
it stops and removes.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "".join(f"Locker {n} holds {n * 37 % 90 + 10} marbles. " for n in range(100, 271))
    + "Locker 142 holds"
)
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


class Server(contextlib.AbstractContextManager):
    """One `vllm serve` on loopback. With `pool=None` it has no connector."""

    def __init__(self, model, pool, *, kv_bytes=256 << 20):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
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
                "kv_load_failure_policy": "recompute",
                "kv_connector_extra_config": {"pool": pool},
            }
            command += ["--kv-transfer-config", json.dumps(transfer)]
        settings = {
            "PYTHONHASHSEED": str(port),  # engines need not agree on it
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # on a CPU, one process fewer to start
        }
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            command,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | settings,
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
        with _HTTP.open(self._url + path, timeout=60) as response:
            return response.read().decode()

    def complete(self, prompt, max_tokens=16):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"return_token_ids": True}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        began, first, events = time.perf_counter(), None, []
        with _HTTP.open(request, timeout=900) as response:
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


def run(model, pool):
    """Returns the three answers, and the second engine's `/metrics`."""
    answers = []

    def ask(label, server):
        answers.append(answer := server.complete(PROMPT))
        print(
            f"{label:24} first token in {answer.first_token_seconds:5.2f} s, "
            f"{answer.cached_tokens:4} of {len(answer.prompt_tokens)} tokens from the pool: "
            f"{answer.text!r}",
            flush=True,
        )

    print("Starting a daemon and two engines, which takes a minute or two", flush=True)
    with daemon(pool, "512MiB"), Server(model, pool) as first, Server(model, pool) as second:
        first.wait()
        second.wait()
        ask("first engine:", first)
        ask("second engine:", second)
        first.kill()
        with Server(model, pool) as restarted:
            ask("first engine, restarted:", restarted.wait())
            subprocess.run([sys.executable, "-m", "shmcache", "stats", "--pool", pool], check=True)
        return answers, second.get("/metrics")


def main():
    parser = argparse.ArgumentParser(description="Two vLLM engines share KV through one pool.")
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    model = parser.parse_args().model
    if not Path(sys.executable).with_name("vllm").exists():
        sys.exit("error: vLLM is not installed beside this Python; try `make example-vllm`")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are stopped
    answers, _ = run(model, f"example-{os.getpid()}")
    if any(answer.tokens != answers[0].tokens for answer in answers):
        sys.exit("error: the outputs differ")
    print("The three outputs are equal.")


if __name__ == "__main__":
    main()
