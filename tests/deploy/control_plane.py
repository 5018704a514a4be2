"""A real Kubernetes control plane on loopback. It has no kubelet, so no pod runs."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import ssl
import subprocess

from support import eventually

CONTROLLERS = "daemonset,deployment,persistentvolume-binder,replicaset,serviceaccount,statefulset"
# A namespace with no label of its own must meet the baseline standard.
ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "PodSecurity",
            "configuration": {
                "apiVersion": "pod-security.admission.config.k8s.io/v1",
                "kind": "PodSecurityConfiguration",
                "defaults": {"enforce": "baseline"},
            },
        }
    ],
}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class ControlPlane(contextlib.ExitStack):
    """etcd, the API server, the controllers and the scheduler. `env` points helm at them."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._token = folder, secrets.token_hex()
        self._certificate = folder / "apiserver.crt"
        self._port, self._etcd_port, self._peer_port = free_ports(3)
        self.env = os.environ | {"KUBECONFIG": f"{folder}/config", "KUBECACHEDIR": str(folder)}

    def start(self):
        self._write_settings()
        etcd = f"http://127.0.0.1:{self._etcd_port}"
        urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        self._run("etcd", *urls, f"--listen-peer-urls=http://127.0.0.1:{self._peer_port}")
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--admission-control-config-file=admission",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        eventually(self._is_ready, 120)
        common = ["--kubeconfig=config", "--secure-port=0", "--leader-elect=false"]
        controllers = [f"--controllers={CONTROLLERS}", "--pvclaimbinder-sync-period=200ms"]
        self._run("kube-controller-manager", *common, *controllers)
        self._run("kube-scheduler", *common)

    def _write_settings(self):
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._certificate),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self._folder / "config").write_text(json.dumps(config))
        (self._folder / "admission").write_text(json.dumps(ADMISSION))
        (self._folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", self._folder / "key"], check=True)

    def _run(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            server = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self.enter_context(server)
        self.callback(server.kill)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("GET", "/readyz")[0] == 200

    def request(self, method, path, body=None):
        """The status and the text of the answer."""
        trust = ssl.create_default_context(cafile=self._certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=60, context=trust)
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def call(self, method, path, body=None):
        """The object in the answer to a request that must succeed."""
        strict = "?fieldValidation=Strict" if body else ""
        status, text = self.request(method, path + strict, body)
        assert status < 300, text
        return json.loads(text)

    def items(self, kind, namespace):
        return self.call("GET", f"/api/v1/namespaces/{namespace}/{kind}")["items"]
