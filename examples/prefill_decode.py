"""One engine prefills a prompt and another decodes it, with the pool as the only link between them.

A stock `vllm-router` stands in front of two `vllm serve`. Run it where vLLM, vllm-router and
shmcache are installed:

    python examples/prefill_decode.py [MODEL]

With no GPU, `make example-prefill-decode` sets that up and runs it. Everything that it starts, it
stops and removes.
"""

import argparse
import os
import re
import signal
import sys

from router import router
from serving import MODEL, Server, complete, daemon

PROMPT = (
    "".join(f"Shelf {n} holds {n * 37 % 90 + 10} jars. " for n in range(100, 190)) + "Shelf 142"
)


def run(model, pool):
    """Returns the routed answer, one engine's own, and the tokens that the decode engine loaded."""
    with daemon(pool, "256MiB"), Server(model, pool) as prefill, Server(model, pool) as decode:
        prefill.wait()
        decode.wait()
        flags = "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
        with router(*flags) as url:
            routed, direct = complete(url, PROMPT), prefill.complete(PROMPT)
        # A routed answer does not count these as cached tokens, so this asks the decode engine.
        loaded = re.search(
            r"^vllm:shmcache_hit_tokens_total{.*} (.*)$", decode.get("/metrics"), re.M
        )
        return routed, direct, int(float(loaded[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    model = parser.parse_args().model
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are stopped
    print("Starting a daemon, two engines and a router, which takes a minute or two", flush=True)
    routed, direct, loaded = run(model, f"example-{os.getpid()}")
    print(
        f"The decode engine took {loaded} of {len(routed.prompt_tokens)} prompt "
        f"tokens from the pool, and wrote {routed.text!r}."
    )
    if routed.tokens != direct.tokens:
        sys.exit("error: one engine alone gives another output")


if __name__ == "__main__":
    main()
