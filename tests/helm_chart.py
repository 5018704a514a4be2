"""What real helm renders from the chart."""

import json
import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).parent.parent / "deploy/helm/shmcache"


def helm(*arguments, values, env=None):
    """Runs helm with `values`, and with the one value that the chart requires."""
    values = json.dumps({"image": {"repository": "shmcache"}} | values)
    command = ["helm", *map(str, arguments), "--values=-"]
    return subprocess.run(
        command, input=values, env=env, capture_output=True, text=True, timeout=120
    )


def render(values, release="shmcache", namespace="default"):
    done = helm("template", release, CHART, f"--namespace={namespace}", values=values)
    assert done.returncode == 0, done.stderr
    return [item for item in yaml.safe_load_all(done.stdout) if item]


def of_kind(kind, objects):
    return [item for item in objects if item["kind"] == kind]


def pods(objects):
    """The pod of each component: "daemon", "vllm" or "router"."""
    templates = (item.get("spec", {}).get("template") for item in objects)
    return {
        template["metadata"]["labels"]["app.kubernetes.io/component"]: template["spec"]
        for template in templates
        if template
    }


def container_of(pod, name):
    (found,) = (c for c in pod["containers"] + pod["initContainers"] if c["name"] == name)
    return found
