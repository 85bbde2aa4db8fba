"""The script through which a raylet starts its Python workers, with a stand-in for Ray's own."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

from ray_on_spark.node.ray_compat import worker_patches, worker_wrapper

RAYS_WORKER = """
import sys, threading
from ray.train.v2._internal.state import util
print(util.is_actor_alive.__name__, threading.active_count(), sys.argv, __name__)
"""


def test_several_patches_apply_to_one_worker_and_rays_script_runs_as_main(tmp_path):
    (script := tmp_path / "default_worker.py").write_text(RAYS_WORKER)
    (tmp_path / "ray/train/v2/_internal/state").mkdir(parents=True)
    (tmp_path / "ray/train/v2/_internal/state/util.py").write_text("def is_actor_alive(): ...")
    (tmp_path / "ray/__init__.py").touch()

    class Node:
        _ray_params = SimpleNamespace(worker_path=str(script))

        def start_raylet(self):
            command = [sys.executable, self._ray_params.worker_path, "--flag"]
            return subprocess.check_output(command, text=True).strip()

    for patch in (worker_wrapper.UNMAP_STORE, worker_wrapper.TRAIN_LOOKUP):
        Node = worker_patches._with_patch(Node, patch)
    with mock.patch.dict(os.environ, {worker_wrapper.STORE_SIZE: "1"}):
        assert Node().start_raylet() == f"_is_actor_alive 2 {[str(script), '--flag']} __main__"
