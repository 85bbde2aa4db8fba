"""Has a head without a dashboard start its Python workers through `train_lookup_worker`."""

from __future__ import annotations

from typing import Any

from . import train_lookup_worker
from .features import Extra
from .installation import release
from .interfaces import Name, Wording
from .worker_scripts import with_worker_script, worker_script_interfaces

_SINCE = (2, 49)
TRAIN_LOOKUP = Extra(
    "Ray Train without a dashboard",
    *worker_script_interfaces(_SINCE),
    Name("ray._private.state:actors", call=(1,), since=_SINCE),
    Wording("train/v2/_internal/state/util.py", ("def is_actor_alive(",), since=_SINCE),
)


def with_train_lookup(base: Any) -> Any:
    if release() < _SINCE or not TRAIN_LOOKUP.is_available():
        return base
    script, variable = train_lookup_worker.__file__, train_lookup_worker.NEXT_SCRIPT
    return with_worker_script(base, script, variable, TRAIN_LOOKUP.attempt)
