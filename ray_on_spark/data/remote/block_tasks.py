"""Inspects and copies blocks for `to_spark`: in a Ray task on their node, or else in the driver."""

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

# The blocks on one node, by number: a reference to each, and its `Block.cuts`.
NodeBlocks = dict[int, tuple[Any, list[int]]]


class Target(NamedTuple):
    """The schema that blocks are converted to. One that the user declared is checked strictly."""

    schema: pa.Schema
    is_declared: bool = False

    def batches(self, table: pa.Table) -> Iterator[pa.RecordBatch]:
        convert = fit_batch if self.is_declared else conform_batch
        for batch in table.to_batches():
            for piece in pieces(batch, _BATCH_BYTES):
                yield convert(piece, self.schema)


@dataclass
class ScanResult:
    """What `scan` found in the blocks of one node. Blocks are keyed by their numbers."""

    schemas: dict[int, pa.Schema] = field(default_factory=dict)  # each distinct one, once
    digests: dict[int, list[int]] = field(default_factory=dict)  # of each piece
    refused: dict[str, str] = field(default_factory=dict)  # by column: why it cannot move
    not_null_free: set[str] = field(default_factory=set)
    misfit: str | None = None  # why a value does not fit the declared schema


def scan(blocks: NodeBlocks, declared: Target | None) -> ScanResult:
    """Finds the blocks' schemas and checksums, and tries converting them to `declared` if given."""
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
    """The greatest common divisor of the intervals or times at each path in these columns."""
    found: dict[Path, int] = {}
    for reference, _ in blocks.values():
        for batch in columns.batches(as_table(ray.get(reference))):
            add_granularities(batch, found)
    return found


def describe(block: Any) -> tuple[pa.Schema, dict[str, str]]:
    """The block's schema in wire types, and for each column that has none, the reason."""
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
