"""Types that the tasks of a Dataset must agree on: across an aggregation, or within one write."""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from ray.data import aggregate

from ray_on_spark.data.remote.conversion.column_facts import is_instant, is_number
from ray_on_spark.data.remote.conversion.open_types import OPEN, ZONE
from ray_on_spark.data.remote.ray_compat import store_if_new, stored

# Without this class, as on Ray 2.37, `min` and `max` give null for anything but numbers.
_EXTREMES_NEED_NUMBERS = not hasattr(aggregate, "AggregateFnV2")


class SharedSchema:
    """The first schema that any task of one step offers, shared through Ray's key-value store."""

    def __init__(self, known: pa.Schema | None = None) -> None:
        self._known, self._name = known, uuid.uuid4().hex

    def offer(self, schema: pa.Schema) -> pa.Schema:
        """Returns the agreed schema, which is this one if no task has offered another before."""
        if self._known is None:
            store_if_new(self._name, schema.serialize().to_pybytes())
        return self.get()

    def get(self) -> pa.Schema:
        if self._known is None and (kept := stored(self._name)):
            self._known = pa.ipc.read_schema(pa.py_buffer(kept))
        return pa.schema([]) if self._known is None else self._known


class AggregateTypes:
    """Restores the types of keys, minima and maxima after an aggregation.

    Ray builds some aggregates row by row, which loses those types. `note_types` runs on the blocks
    before the aggregation, and `restore_types` on the blocks after it.
    """

    def __init__(self, keys: Sequence[str], known: pa.Schema | None) -> None:
        self._keys, self._source = keys, SharedSchema(known)

    def note_types(self, block: Any) -> Any:
        if isinstance(block, pa.Table) and block.num_rows:
            self._source.offer(block.schema)
        return block

    def restore_types(self, block: Any) -> Any:
        if not isinstance(block, pa.Table):
            return block
        schema = self._source.get()
        kinds = {f"{end}({it.name})": it.type for it in schema for end in ("min", "max")}
        kinds |= {it.name: it.type for it in schema if it.name in self._keys}
        fields = []
        for field in block.schema:
            kind = kinds.get(field.name)
            if kind is None:
                is_plain_time = pa.types.is_timestamp(field.type) and not field.type.tz
                if is_plain_time and any(map(is_instant, kinds.values())):
                    field = field.with_metadata({OPEN: ZONE})
            elif _is_lost(field, kind) and field.name not in self._keys:
                raise ValueError(
                    f"column {field.name!r}: this release of Ray finds extremes only of numbers. "
                    "Use map_groups, or aggregate in Spark."
                )
            elif not (pa.types.is_nested(kind) or pa.types.is_null(kind)):
                field = field.with_type(kind)
            fields.append(field)
        return block.cast(pa.schema(fields))


def _is_lost(field: pa.Field, kind: pa.DataType) -> bool:
    return _EXTREMES_NEED_NUMBERS and pa.types.is_null(field.type) and not is_number(kind)
