"""What is done to a block for `to_spark`: by a Ray task on its node, or by the driver if small."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import ray

from ray_on_spark.data.remote.conversion.arrow_types import wire_schema
from ray_on_spark.data.remote.conversion.arrow_values import conform_batch, pieces
from ray_on_spark.data.remote.conversion.column_facts import (
    Path,
    add_granularities,
    has_no_null_elements,
)
from ray_on_spark.data.remote.conversion.fitting import fit_batch
from ray_on_spark.data.remote.conversion.open_types import with_type_notes
from ray_on_spark.data.remote.protocol.channel import digest

_BATCH_BYTES = 4 << 20

# By number: a reference to the block, and the rows at which its pieces begin and end.
NodeBlocks = dict[int, tuple[Any, list[int]]]


class Target(NamedTuple):
    schema: pa.Schema
    is_declared: bool = False

    def batches(self, table: pa.Table) -> Iterator[pa.RecordBatch]:
        convert = fit_batch if self.is_declared else conform_batch
        for batch in table.to_batches():
            for piece in pieces(batch, _BATCH_BYTES):
                yield convert(piece, self.schema)


@dataclass
class ScanResult:
    schemas: dict[int, pa.Schema] = field(default_factory=dict)  # under the first block of each
    digests: dict[int, list[int]] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    not_null_free: set[str] = field(default_factory=set)
    misfit: str | None = None


def scan(blocks: NodeBlocks, declared: Target | None) -> ScanResult:
    found = ScanResult()
    for number, (reference, cuts) in blocks.items():
        block = ray.get(reference)
        schema, reasons = describe(block)
        found.refused.update(reasons)
        if reasons:
            continue
        table = as_table(block)
        schema = with_type_notes(schema, table)
        if not any(schema.equals(it, check_metadata=True) for it in found.schemas.values()):
            found.schemas[number] = schema
        found.not_null_free.update(
            it for it in table.column_names if not has_no_null_elements(table[it])
        )
        found.digests[number] = [digest(table[a:b]) for a, b in itertools.pairwise(cuts)]
        try:
            for _ in declared.batches(table) if declared else ():
                pass
        except ValueError as error:
            found.misfit = str(error)
            break
    return found


def granularities(blocks: NodeBlocks, columns: Target) -> dict[Path, int]:
    found: dict[Path, int] = {}
    for reference, _ in blocks.values():
        for batch in columns.batches(as_table(ray.get(reference))):
            add_granularities(batch, found)
    return found


def copy(block: Any) -> Any:
    return block


def describe(block: Any) -> tuple[pa.Schema, dict[str, str]]:
    """The block's columns as they will cross, and the reason for each one that cannot."""
    try:
        return wire_schema(as_table(block).schema)
    except Exception:
        # Only a pandas block can fail to convert. One column at a time shows which is to blame.
        refused = {}
        for name in block.columns:
            try:
                as_table(block[[name]])
            except Exception as error:
                refused[str(name)] = f"Arrow cannot hold its values ({error})"
        if not refused:
            raise
        return pa.schema([]), refused


def as_table(block: Any) -> pa.Table:
    if isinstance(block, pa.Table):
        return block
    from ray.data.block import BlockAccessor  # seconds to import, and needed only for pandas

    return BlockAccessor.for_block(block).to_arrow()
