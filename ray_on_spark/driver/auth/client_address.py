"""A `ray://` address that takes the cluster's certificate into a Spark task.

Ray reads certificates only from files, and an executor may run no Ray node that has them. Spark's
own way of shipping files would leave the key on every executor's disk until the application ends.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...node import tls

# This runs where the address is unpickled, perhaps without this package. The files that it writes
# have no name, so they go with the process. A later task in the same process reuses them.
_ARRIVAL = """
import os, tempfile
if os.environ.get("RAY_ON_SPARK_CERTIFICATE_OF") != owner:
    for name, (path, text) in files.items():
        if not os.access(path, os.R_OK):
            with tempfile.TemporaryFile("w") as file:
                file.write(text)
                path = f"/proc/{os.getpid()}/fd/{os.dup(file.fileno())}"
        os.environ[name] = path
    os.environ.update(RAY_USE_TLS="1", RAY_ON_SPARK_CERTIFICATE_OF=owner)
"""


class ClientAddress(str):
    """Carries the TLS files when PySpark pickles it. Other pickles hold only the plain string."""

    _paths: dict[str, str]

    @classmethod
    def of(cls, address: str, variables: Mapping[str, str]) -> str:
        if not tls.is_on(variables):
            return address
        carrier = cls(address)
        carrier._paths = {name: variables[name] for name in tls.FILES}
        return carrier

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        plain = "".join(self)
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "pyspark.serializers" not in callers or not Path(self._paths[tls.KEY]).exists():
            return str, (plain,)
        files = {name: (it, Path(it).read_text("utf-8")) for name, it in self._paths.items()}
        given = {"code": _ARRIVAL, "address": plain, "owner": self._paths[tls.KEY], "files": files}
        return eval, ("exec(code) or address", given)
