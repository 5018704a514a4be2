"""Real helm installs the chart, and real controllers make its pods under pod security admission."""

import subprocess

import pytest
import yaml
from control_plane import ControlPlane
from helm_chart import CHART, container_of, helm
from pages import code_blocks
from support import eventually

INSTALL = code_blocks("operating/deploy.md", "sh")[-1]
(OWN_ENGINES,) = map(yaml.safe_load, code_blocks("operating/deploy.md", "yaml"))
ENGINES = {"vllm": {"model": "Qwen/Qwen3-8B"}}
TIERS = {"remote": {"url": "valkeys://valkey", "passwordSecret": "valkey", "caSecret": "ca"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


def add_node(cluster, name, labels):
    room = {"cpu": "64", "memory": "128Gi", "pods": "110", "nvidia.com/gpu": "8"}
    node = {
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }
    cluster.call("POST", "/api/v1/nodes", node)


def add_namespace(cluster, name, standard):
    labels = {"pod-security.kubernetes.io/enforce": standard}
    cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})


def deploy(cluster, namespace, values):
    flags = ["--install", "shmcache", CHART, f"--namespace={namespace}"]
    done = helm("upgrade", *flags, values=values, env=cluster.env)
    assert done.returncode == 0, done.stderr


def wait_for_pods(cluster, namespace, count, condition=lambda pod: True):
    """The pods by component, once that many meet the condition."""

    def found():
        pods = list(filter(condition, cluster.items("pods", namespace)))
        return len(pods) == count and pods

    try:
        pods = eventually(found, 60)
    except AssertionError:
        pytest.fail("\n".join(event["message"] for event in cluster.items("events", namespace)))
    return {pod["metadata"]["labels"].get("app.kubernetes.io/component"): pod for pod in pods}


def has_node(pod):
    return "nodeName" in pod["spec"]


def is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]


def remove(cluster, pod):
    """What a kubelet does once a pod has stopped."""
    path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
    cluster.call("DELETE", f"{path}?gracePeriodSeconds=0")


def test_the_manuals_install_runs_a_daemon_and_an_engine_on_the_gpu_node(cluster):
    add_node(cluster, "gpu", {"nvidia.com/gpu.present": "true"})
    add_node(cluster, "no-gpu", {})
    subprocess.run(["sh", "-ec", INSTALL], cwd=CHART.parents[2], env=cluster.env, check=True)
    pods = wait_for_pods(cluster, "shmcache", 2, has_node)
    nodes = {component: pod["spec"]["nodeName"] for component, pod in pods.items()}
    assert nodes == {"daemon": "gpu", "vllm": "gpu"}

    # The admission is real: it refuses the same pod with the node's /dev/shm.
    spec = pods["daemon"]["spec"] | {
        "volumes": [{"name": "pool", "hostPath": {"path": "/dev/shm"}}]
    }
    pod = {"metadata": {"name": "host-path"}, "spec": spec}
    status, text = cluster.request("POST", "/api/v1/namespaces/shmcache/pods", pod)
    assert (status, "violates PodSecurity" in text) == (403, True)


def test_an_upgraded_daemon_takes_its_memory_back_from_a_pod_that_took_it(cluster):
    add_node(cluster, "tight", {"test": "upgrade"})
    add_namespace(cluster, "upgrade", "baseline")
    values = {"nodeSelector": {"test": "upgrade"}}
    deploy(cluster, "upgrade", values)
    old = wait_for_pods(cluster, "upgrade", 1, has_node)["daemon"]

    drives = {"disk": {"size": "1TB", "hostPaths": ["/mnt/a", "/mnt/b"]}}
    deploy(cluster, "upgrade", values | drives | TIERS | {"size": "96GiB"})
    wait_for_pods(cluster, "upgrade", 1, is_leaving)
    other = {"name": "other", "image": "other", "resources": {"requests": {"memory": "100Gi"}}}
    metadata = {"name": "other", "labels": {"app.kubernetes.io/component": "other"}}
    pod = {"metadata": metadata, "spec": {"nodeName": "tight", "containers": [other]}}
    other = cluster.call("POST", "/api/v1/namespaces/upgrade/pods", pod)
    remove(cluster, old)

    assert "other" in wait_for_pods(cluster, "upgrade", 1, is_leaving)
    remove(cluster, other)
    new = wait_for_pods(cluster, "upgrade", 1, has_node)["daemon"]
    assert "--size=96GiB" in container_of(new["spec"], "shmcache")["args"]


def test_the_manuals_patch_gives_a_restricted_engine_in_another_namespace_the_pool(cluster):
    add_node(cluster, "shared", {"test": "own"})
    add_namespace(cluster, "pools", "baseline")
    add_namespace(cluster, "team", "restricted")
    deploy(cluster, "pools", {"nodeSelector": {"test": "own"}, "pool": {"namespaces": ["team"]}})

    rights = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    pod = {
        "nodeSelector": {"test": "own"},
        "tolerations": [{"operator": "Exists"}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{"name": "vllm", "image": "vllm/vllm-openai", "securityContext": rights}],
    }
    labels = {"app.kubernetes.io/component": "own"}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    path = "/apis/apps/v1/namespaces/team/deployments"
    cluster.call("POST", path, {"metadata": {"name": "own"}, "spec": spec})
    cluster.call("PATCH", f"{path}/own", OWN_ENGINES)
    wait_for_pods(cluster, "team", 1, lambda pod: has_node(pod) and "initContainers" in pod["spec"])

    def folder(namespace):
        (claim,) = cluster.items("persistentvolumeclaims", namespace)
        volume = cluster.call("GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
        return volume["spec"]["hostPath"]["path"]

    assert folder("team") == folder("pools") == "/dev/shm/shmcache_pools"


@pytest.mark.parametrize("mode", ["none", "kv-aware", "prefill-decode"])
def test_a_pool_in_the_engines_pod_meets_the_restricted_standard(cluster, mode):
    add_namespace(cluster, mode, "restricted")
    values = {"scope": "pod", "disk": {"size": "1TB"}, "monitoring": {"dashboard": True}}
    deploy(cluster, mode, values | ENGINES | TIERS | {"router": {"mode": mode, "image": "router"}})
    pods = wait_for_pods(cluster, mode, 2 if mode == "kv-aware" else 1)
    assert container_of(pods["vllm"]["spec"], "shmcache")["restartPolicy"] == "Always"

    service = cluster.call("GET", f"/api/v1/namespaces/{mode}/services/shmcache-vllm")["spec"]
    front = pods.get("router", pods["vllm"])
    assert service["selector"].items() <= front["metadata"]["labels"].items()
    (port,) = (port for each in front["spec"]["containers"] for port in each.get("ports", []))
    assert port["containerPort"] == service["ports"][0]["targetPort"]
