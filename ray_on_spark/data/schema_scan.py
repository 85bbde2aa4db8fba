"""Looks through a Dataset's blocks where they lie, before Spark is told of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray
from pyspark.sql.types import StructType

from ray_on_spark.data import placement
from ray_on_spark.data.blocks import Block, locate
from ray_on_spark.data.remote import block_tasks
from ray_on_spark.data.remote.block_tasks import Share, Target
from ray_on_spark.data.remote.conversion.arrow_types import natural_schema
from ray_on_spark.data.remote.conversion.column_facts import Path
from ray_on_spark.data.remote_calls import near, remote_call
from ray_on_spark.data.schemas import refuse, relabelled, spark_schema
from ray_on_spark.data.source import Source
from ray_on_spark.data.transfer import Transfer
from ray_on_spark.errors import ColumnError


class Surveyor:
    def __init__(self, transfer: Transfer, blocks: list[Block], sources: Sequence[Source]) -> None:
        self.digests: dict[int, list[int]] = {}
        self.solid: set[str] = set()  # the columns whose arrays are known to have no null in them
        self._transfer = transfer
        self._blocks = blocks
        self._sources = sources

    def survey(self, declared: Target | None) -> list[pa.Schema]:
        """The blocks' schemas, in order of appearance. Raises for what cannot cross or fit."""
        ids = {block.reference.hex() for block in self._blocks}
        for source in self._sources:
            if not declared and ids <= source.block_ids:
                self.solid = set(source.tensor_columns)
                return [natural_schema(source.schema)[0]]
        schemas, refused, not_solid = {}, {}, set()
        for found in self._on_each_node(block_tasks.survey, declared):
            if found.misfit:
                raise ColumnError(f"to_spark: {found.misfit}. Change the schema, or the values.")
            schemas.update(found.schemas)
            refused.update(found.refused)
            not_solid |= found.not_solid
            self.digests.update(found.digests)
        refuse("to_spark", refused)
        self.solid = {name for it in schemas.values() for name in it.names} - not_solid
        return [schemas[number] for number in sorted(schemas)]

    def labels(self, schema: pa.Schema, origins: Mapping[str, Any]) -> StructType:
        """The columns' Spark types, with what Arrow could not carry of those that they once had."""
        natural = spark_schema(schema)
        hoped = relabelled(natural, origins, {})
        columns = pa.schema([it for it, a, b in zip(schema, natural, hoped, strict=True) if a != b])
        if not columns:
            return natural
        grains: dict[Path, int] = {}
        for found in self._on_each_node(block_tasks.grains, Target(columns)):
            grains |= {path: math.gcd(grain, grains.get(path, 0)) for path, grain in found.items()}
        return relabelled(natural, origins, grains)

    def _on_each_node(self, look: Callable[[Share, Any], Any], target: Target | None) -> list[Any]:
        blocks, transfer = self._blocks, self._transfer
        homes = placement.choose_homes(locate(blocks), transfer.cluster.last_status())
        shares: dict[str, Share] = defaultdict(dict)
        for number, (block, home) in enumerate(zip(blocks, homes, strict=True)):
            shares["" if block.is_small else home][number] = block.reference, block.cuts()
        small = shares.pop("", {})
        replies = [remote_call(look, **near(at)).remote(it, target) for at, it in shares.items()]
        shares.clear()  # a traceback must not pin them
        with transfer.ticking(lambda: f"checking the columns of {len(blocks):,} blocks"):
            return [look(small, target), *ray.get(replies)]
