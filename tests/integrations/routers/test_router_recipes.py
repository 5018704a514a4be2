"""The commands in the recipes with a router parse, and agree with one another."""

from pathlib import Path

import yaml
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_router.launch_router import parse_router_args

RECIPES = Path(__file__).parents[3] / "deploy/kubernetes"


def parsed(recipe):
    """The router's arguments, and each engine's."""
    workloads = yaml.safe_load_all((RECIPES / recipe).read_text())
    pods = [item["spec"]["template"]["spec"] for item in workloads if "template" in item["spec"]]
    containers = [container for pod in pods for container in pod["containers"]]
    assert all({"name": "SHMCACHE_VLLM", "value": "1"} in one["env"] for one in containers[:-1])
    *engines, router = [one["command"] + one.get("args", []) for one in containers]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--host")
    parser.add_argument("--port")
    engines = [parser.parse_args(["--model", *command[2:]]) for command in engines]
    router = parse_router_args(router[1:])
    router._validate_router_args()
    return router, engines


def test_the_router_listens_to_the_events_of_each_engine():
    router, (engine,) = parsed("router.yaml")
    assert engine.kv_events_config.enable_kv_cache_events
    assert (router.kv_event_model, router.kv_event_block_size) == (engine.model, engine.block_size)
    port = engine.kv_events_config.endpoint.rpartition(":")[2]
    hosts = [url.removeprefix("http://").partition(":")[0] for url in router.worker_urls]
    assert len(hosts) == 2
    assert all(f"tcp://{host}:{port}" in str(vars(router)) for host in hosts)


def test_the_router_reaches_a_prefill_and_a_decode_engine_that_share():
    router, (prefill, decode) = parsed("prefill-decode.yaml")
    assert router.prefill_urls[0][0] == f"http://{prefill.host}:{prefill.port}"
    assert router.decode_urls == [f"http://{decode.host}:{decode.port}"]
    assert prefill.model == decode.model
