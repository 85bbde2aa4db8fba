"""Lets a dropped Dataset's blocks go on an older Ray."""

from __future__ import annotations

from ...node.ray_compat.interfaces import Name

_OPERATORS = "ray.data._internal.logical.operators"
_HOLDERS_OF_BLOCKS = ("from_operators:AbstractFrom", "input_data_operator:InputData")


def stop_keeping_blocks() -> None:
    """Ray 2.37 caches a method for the whole class, which keeps every instance for ever."""
    for path in _HOLDERS_OF_BLOCKS:
        operator = Name(f"{_OPERATORS}.{path}").find()
        method = getattr(operator, "aggregate_output_metadata", None)
        if method is not None and hasattr(method, "cache_clear"):
            operator.aggregate_output_metadata = method.__wrapped__
            method.cache_clear()
