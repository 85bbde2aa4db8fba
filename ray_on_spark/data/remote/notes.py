"""What one step of a Dataset tells a later one, or the driver, through Ray's key-value store."""

import logging
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ray_on_spark.node.ray_private.ray_data.needed_store import store_if_new, stored, stored_under

_CURE = 'Use map_batches with batch_format="pyarrow", or cast the column in Spark first.'


@dataclass
class Notes:
    step: str  # unique
    operation: str  # as the user would name it
    _written: set[str] = field(default_factory=set)

    def doubt(self, column: str, why: str) -> None:
        text = f"Column {column!r} may have lost its meaning in {self.operation}: {why}. {_CURE}"
        if self._write(f"doubt/{column}", text.encode()):
            logging.getLogger("ray_on_spark").warning("%s", text)  # for those who stay in Ray

    def doubts(self) -> list[str]:
        return [it.decode() for it in stored_under(f"{self.step}/doubt/")]

    def keep_schema(self, block: Any) -> Any:
        if isinstance(block, pa.Table) and block.num_rows:
            self._write("schema", block.schema.serialize().to_pybytes())
        return block

    def schema(self) -> pa.Schema:
        kept = stored(f"{self.step}/schema")
        return pa.ipc.read_schema(pa.py_buffer(kept)) if kept else pa.schema([])

    def _write(self, key: str, value: bytes) -> bool:
        """True for the first writer only."""
        if key in self._written:
            return False
        self._written.add(key)
        return store_if_new(f"{self.step}/{key}", value)
