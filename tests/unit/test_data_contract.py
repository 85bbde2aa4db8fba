"""A cell's fate depends on that cell alone: seeded tables through a library of functions."""

import pyarrow as pa
import pytest

from ray_on_spark.data.remote.conversion.arrow_types import wire_schema
from tests.support.conversions import as_in_spark, blocks_from, declared_batches, pandas_kinds
from tests.support.functions import ROWS, differences, function_for, seeded_table, spelt, variants

formats = pytest.fixture(params=["numpy", "pandas", "pandas on numpy", "rows"], name="batch_format")
batch_format = formats(pandas_kinds)


def slices(variant):
    starts = range(0, variant.table.num_rows, variant.batch_size)
    return [variant.table.slice(it, variant.batch_size) for it in starts]


def described(table):
    return {
        name: (str(column.type), [spelt(it) for it in column.to_pylist()[:ROWS]])
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def through_dataset(batch_format, variant):
    function = function_for(batch_format, variant)
    blocks = [it for part in slices(variant) for it in blocks_from(batch_format, function, part)]
    return as_in_spark(blocks)


@pytest.mark.parametrize("seed", range(12))
def test_no_cell_or_type_depends_on_other_rows_batches_names_or_reads(batch_format, seed):
    (_, first), *others = variants(seeded_table(seed), seed).items()
    expected = described(through_dataset(batch_format, first))
    for change, variant in others:
        found = described(through_dataset(batch_format, variant))
        assert not (wrong := differences(found, expected)), f"{change}:\n{wrong}"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shown_as", ["numpy", "pandas"])
def test_map_in_ray_gives_what_a_dataset_gives(shown_as, seed):
    for change, variant in variants(seeded_table(seed), seed).items():
        expected = through_dataset(shown_as, variant)
        schema, batches = wire_schema(expected.schema)[0], []
        for part in slices(variant):
            (batch,) = part.combine_chunks().to_batches()
            batches += declared_batches(function_for(shown_as, variant), batch, schema, shown_as)
        wrong = differences(described(pa.Table.from_batches(batches)), described(expected))
        assert not wrong, f"{change}:\n{wrong}"
