"""Has a head without a dashboard start its Python workers through `train_lookup_worker`."""

from __future__ import annotations

import os
from typing import Any

from . import train_lookup_worker
from .installation import release
from .interfaces import Attribute, Name, Wording
from .kinds import Extra

_SINCE = (2, 49)
TRAIN_LOOKUP = Extra(
    "Ray Train without a dashboard",
    Name("ray._private.node:Node.start_raylet", since=_SINCE),
    Attribute("ray._private.parameter:RayParams", ("worker_path",), since=_SINCE),
    Name("ray._private.state:actors", call=(1,), since=_SINCE),
    Wording("train/v2/_internal/state/util.py", ("def is_actor_alive(",), since=_SINCE),
)


def with_train_lookup(base: Any) -> Any:
    class Node(base):
        def start_raylet(self, *args: Any, **kwargs: Any) -> Any:
            with TRAIN_LOOKUP.attempt():
                os.environ[train_lookup_worker.NEXT_SCRIPT] = self._ray_params.worker_path
                self._ray_params.worker_path = train_lookup_worker.__file__
            return super().start_raylet(*args, **kwargs)

    return Node if release() >= _SINCE and TRAIN_LOOKUP.is_available() else base
