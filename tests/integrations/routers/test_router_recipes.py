"""The commands of the chart with a router parse, and agree with one another."""

from helm_chart import pods, render
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_router.launch_router import parse_router_args


def parsed(mode):
    """The router's arguments, and each engine's."""
    vllm = {"model": "Qwen/Qwen3-8B", "replicas": 2}
    specs = pods(render({"vllm": vllm, "router": {"mode": mode, "image": "router"}})).values()
    commands = {
        one["name"]: one.get("command", []) + one["args"]
        for spec in specs
        for one in spec["containers"]
    }
    router = commands["router"]
    engines = [commands[name] for name in ("vllm", "prefill", "decode") if name in commands]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--host")
    parser.add_argument("--port")
    engines = [parser.parse_args(["--model", *command[2:]]) for command in engines]
    router = parse_router_args(router[1:])
    router._validate_router_args()
    return router, engines


def test_the_router_listens_to_the_events_of_each_engine():
    router, (engine,) = parsed("kv-aware")
    assert engine.kv_events_config.enable_kv_cache_events
    assert (router.kv_event_model, router.kv_event_block_size) == (engine.model, engine.block_size)
    port = engine.kv_events_config.endpoint.rpartition(":")[2]
    hosts = [url.removeprefix("http://").partition(":")[0] for url in router.worker_urls]
    assert len(hosts) == 2
    assert all(f"tcp://{host}:{port}" in str(vars(router)) for host in hosts)


def test_the_router_reaches_a_prefill_and_a_decode_engine_that_share():
    router, (prefill, decode) = parsed("prefill-decode")
    assert router.prefill_urls[0][0] == f"http://{prefill.host}:{prefill.port}"
    assert router.decode_urls == [f"http://{decode.host}:{decode.port}"]
    assert prefill.model == decode.model
