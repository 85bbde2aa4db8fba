"""Code that runs on executors and Ray nodes, where this package is not installed.

It travels by value, so it imports only itself, the standard library, Ray, NumPy and PyArrow,
and it raises and returns only types from those.
"""

import pickle
from typing import Any


def call_pickled(function: bytes, *args: Any) -> Any:
    return pickle.loads(function)(*args)
