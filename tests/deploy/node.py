"""A node that runs the chart's pods. It does the kubelet's part, with nspawn as the runtime."""

import contextlib
import json
import tempfile
from pathlib import Path

from containers import BUILT, IMAGE, Container
from helm_chart import of_kind, pods, render

from shmcache._util.sizes import parse_size

ENTRYPOINT = json.loads((BUILT / "image.json").read_text())["OCIv1"]["config"]["Entrypoint"]


class Node(contextlib.ExitStack):
    """`shm` stands for the node's /dev/shm."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.shm = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.shm.chmod(0o1777)

    def pod(self, component, values, address="127.0.0.1"):
        """A new pod of the chart, in which nothing has run yet."""
        objects = render(values | {"pool": values.get("pool", {}) | {"hostPath": str(self.shm)}})
        spec = pods(objects)[component]
        claims = {
            volume["spec"]["claimRef"]["name"]: Path(volume["spec"]["hostPath"]["path"])
            for volume in of_kind("PersistentVolume", objects)
        }
        folders = {volume["name"]: self._make(volume, claims) for volume in spec["volumes"]}
        return Pod(self, spec, folders, address)

    def _make(self, volume, claims):
        if "emptyDir" in volume:
            in_memory = volume["emptyDir"].get("medium") == "Memory"
            folder = Path(tempfile.mkdtemp(dir=self.shm if in_memory else self._folder))
            folder.chmod(0o777)
        else:
            folder = claims[volume["persistentVolumeClaim"]["claimName"]]
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        return folder


class Pod:
    def __init__(self, node, spec, folders, address):
        self._node, self._spec, self._address = node, spec, address
        self.folders = folders

    def initialize(self):
        """Runs the init containers, but for a sidecar."""
        for container in self._spec["initContainers"]:
            if "restartPolicy" not in container:
                done = self.start(container["name"])
                assert done.wait() == 0, done.output
        return self

    def start(self, name, command=None, root=IMAGE, flags=()):
        """Starts one of its containers, with its user, rights, mounts, variables and memory."""
        containers = self._spec["initContainers"] + self._spec["containers"]
        (container,) = (each for each in containers if each["name"] == name)
        rights = self._spec["securityContext"] | container["securityContext"]
        kept = "".join(f",+{each.lower()}" for each in rights["capabilities"].get("add", []))
        become = ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}"]
        become += [f"--reuid={rights['runAsUser']}", f"--regid={rights['runAsGroup']}"]
        become += ["--groups=" + ",".join(map(str, rights["supplementalGroups"]))]

        # Without SYS_NICE, the runtimes' default seccomp profile refuses these calls.
        flags = [*flags, "--read-only", "--system-call-filter=~mbind set_mempolicy get_mempolicy"]
        for mount in container["volumeMounts"]:
            Path(f"{root}{mount['mountPath']}").mkdir(parents=True, exist_ok=True)
            bind = "--bind-ro" if mount.get("readOnly") else "--bind"
            flags.append(f"{bind}={self.folders[mount['name']]}:{mount['mountPath']}")
        variables = [each for each in container.get("env", []) if "value" in each]
        become += ["env", *(f"{each['name']}={each['value']}" for each in variables)]

        command = command or container.get("command", ENTRYPOINT) + container.get("args", [])
        command = [word.replace("$(POD_IP)", self._address) for word in command]
        memory = parse_size(container["resources"]["limits"]["memory"])
        return self._node.enter_context(Container(root, *flags, *become, *command, memory=memory))
