"""Puts the API server and the node together, and tells spark-submit where they are."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.applications import Submission
from tests.support.daemons import QUICK_JVM, SPARK_HOME, start_logged
from tests.support.kubernetes.api import PROGRAMS, api_server
from tests.support.kubernetes.node import Node
from tests.support.namespaces import BRIDGE_ADDRESS, _why_unavailable, bridged_hosts


class KubernetesCluster:
    def __init__(self, api, node, shared, env):
        self.api = api
        self.master_url = f"k8s://{api.url}"
        self.shared = shared  # Anyone may write here, and it is the same in every pod.
        self.env = env  # For spark-submit, in client or cluster mode.
        self._node = node

    def submit(self, *arguments):
        log = self.shared / f"submit-{secrets.token_hex(4)}.log"
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        command = [SPARK_HOME / "bin/spark-submit", *arguments]
        return Submission(start_logged(command, log, os.environ | self.env | path), log)

    def pods(self, role=None):
        """Those that run, oldest first. `role` is "driver" or "executor"."""
        return [pod for pod in self._node.running() if role in (None, pod.role)]

    def leftovers(self):
        return self.pods()

    @property
    def ended(self):
        return self._node.ended()


@contextlib.contextmanager
def kubernetes_cluster():
    if reason := _why_no_programs() or _why_unavailable():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"No Kubernetes: {reason}. Use `make test-platforms`.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pods-")))
        # Not under TMPDIR, which may be too long for the path of a socket.
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="k8s-", dir="/tmp")))
        shared.chmod(0o777)
        (control_plane,) = stack.enter_context(bridged_hosts(["kubernetes"], [PROGRAMS[0].parent]))
        api = stack.enter_context(api_server(control_plane))
        node = stack.enter_context(Node(api, folder, shared))
        env = {
            "KUBECONFIG": str(_write_kubeconfig(folder / "kubeconfig", api)),
            "SPARK_CONF_DIR": str(_write_spark_conf(folder / "conf")),
            # Unlike spark.driver.host, this does not travel to a driver pod.
            "SPARK_LOCAL_IP": BRIDGE_ADDRESS,
        }
        yield KubernetesCluster(api, node, shared, env)


def _why_no_programs():
    missing = [program for program in (*PROGRAMS, "openssl", "java") if not shutil.which(program)]
    return f"`{missing[0]}` is not installed" if missing else None


def _write_kubeconfig(path, api):
    server = {"server": api.url, "certificate-authority": str(api.certificate)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "tests", "user": {"token": api.token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    path.write_text(json.dumps(config))
    return path


def _write_spark_conf(folder):
    folder.mkdir()
    lines = [f"spark.{role}.defaultJavaOptions {QUICK_JVM}\n" for role in ("driver", "executor")]
    (folder / "spark-defaults.conf").write_text("".join(lines))
    return folder
