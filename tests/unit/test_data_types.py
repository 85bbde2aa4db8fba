import datetime
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import SparseVector, Vectors, VectorUDT
from pyspark.sql import types as T
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from ray_on_spark.data.remote.block_tasks import describe
from ray_on_spark.data.remote.conversion.arrow_types import wire_schema, wire_type
from ray_on_spark.data.remote.conversion.arrow_values import conform, conform_batch
from ray_on_spark.data.remote.conversion.column_facts import has_no_null_elements
from ray_on_spark.data.remote.sending import cut_blocks
from ray_on_spark.data.schemas import arrow_schema, common_schema, spark_schema
from ray_on_spark.errors import ColumnError

EPOCH = datetime.datetime(1970, 1, 1)
VECTOR_STORAGE = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def in_spark(array):
    """The Spark type and the values that a column has on arrival."""
    target = wire_type(array.type)
    result = conform(array, target)
    result.validate(full=True)
    assert result.type == target
    return spark_schema(pa.schema([("x", target)]))["x"].dataType.simpleString(), result.to_pylist()


def stored_vectors(*vectors):
    return pa.array([v and VectorUDT().serialize(v) for v in vectors], VECTOR_STORAGE)


@pytest.mark.parametrize(
    ("source", "values", "spark_type"),
    [
        (pa.uint8(), [255], "smallint"),
        (pa.uint16(), [65535], "int"),
        (pa.uint32(), [2**32 - 1], "bigint"),
        (pa.uint64(), [2**64 - 1], "decimal(20,0)"),
        (pa.large_string(), ["é"], "string"),
        (pa.large_binary(), [b"\0"], "binary"),
        (pa.binary(2), [b"ab"], "binary"),
        (pa.date64(), [datetime.date(1969, 1, 2)], "date"),
        (pa.timestamp("s"), [EPOCH], "timestamp_ntz"),
        (pa.duration("ms"), [datetime.timedelta(days=-1)], "interval day to second"),
        (pa.decimal256(38, 2), [Decimal("1.25")], "decimal(38,2)"),
        (pa.decimal128(3, -2), [Decimal("12300")], "decimal(5,0)"),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b", "a"], "string"),
        (pa.large_list(pa.uint8()), [[1, None], []], "array<smallint>"),
        (pa.list_(pa.int8(), 2), [[1, 2]], "array<tinyint>"),
        (pa.map_(pa.large_string(), pa.uint8()), [[("a", 1)], []], "map<string,smallint>"),
        (pa.struct([("a b", pa.uint8())]), [{"a b": 1}], "struct<a b:smallint>"),
    ],
)
def test_arrow_types_become_the_natural_spark_type(source, values, spark_type):
    rows = [None, *values, None, *values]
    assert in_spark(pa.array(rows, source)) == (spark_type, rows)
    assert in_spark(pa.array(rows, source)[1:-1]) == (spark_type, rows[1:-1])


def test_half_floats_widen_and_keep_nan_apart_from_null():
    halves = pa.array(np.array([1.5, np.nan, 0], np.float16), mask=np.array([False, False, True]))
    spark_type, (number, nan, null) = in_spark(halves)
    assert (spark_type, number, math.isnan(nan), null) == ("float", 1.5, True, None)


def test_nanoseconds_round_down_on_both_sides_of_1970():
    microsecond = datetime.timedelta(microseconds=1)
    assert in_spark(pa.array([1999, -1, None], pa.timestamp("ns"))) == (
        "timestamp_ntz",
        [EPOCH + microsecond, EPOCH - microsecond, None],
    )


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_a_zoned_timestamp_keeps_its_instant(unit):
    instant = datetime.datetime(2024, 3, 10, 9, 30, tzinfo=datetime.timezone.utc)
    assert in_spark(pa.array([instant], pa.timestamp(unit, "Asia/Tokyo"))) == (
        "timestamp",
        [instant],
    )


@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 4), (3, 1, 2, 3)])
@pytest.mark.parametrize(
    "build", [ArrowTensorArray.from_numpy, pa.FixedShapeTensorArray.from_numpy_ndarray]
)
def test_tensors_become_nested_arrays(build, shape):
    tensors = np.arange(math.prod(shape), dtype=np.uint8).reshape(shape)
    depth = len(shape) - 1
    expected = "array<" * depth + "smallint" + ">" * depth
    assert in_spark(build(tensors)[1:]) == (expected, tensors[1:].tolist())


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([pa.array([[1.0], None, []])], True),
        ([pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3)))], True),
        ([pa.array([[1]]), pa.array([[2, None]])], False),
        ([pa.ListArray.from_arrays([0, 1], pa.DictionaryArray.from_arrays([0], [None]))], False),
        ([pa.array([1])], False),
    ],
)
def test_a_null_inside_any_array_of_numbers_is_noticed(chunks, expected):
    assert has_no_null_elements(pa.chunked_array(chunks)) == expected


def test_tensors_of_varying_shape_keep_each_shape():
    tensors = [np.ones((1, 1)), np.arange(6.0).reshape(2, 3), np.ones((2, 0)), np.ones((3, 1))]
    column = ArrowVariableShapedTensorArray.from_numpy(tensors).take(pa.array([0, 1, None, 2, 3]))
    expected = [tensors[1].tolist(), None, [[], []], tensors[3].tolist()]
    assert in_spark(column[1:]) == ("array<array<double>>", expected)


def test_a_tensor_inside_a_struct_is_converted():
    column = pa.StructArray.from_arrays([ArrowTensorArray.from_numpy(np.eye(2))], ["t"])
    assert in_spark(column) == ("struct<t:array<double>>", [{"t": [1, 0]}, {"t": [0, 1]}])


def test_sparse_dense_and_null_vectors_become_arrays():
    vectors = stored_vectors(
        Vectors.dense(9),
        Vectors.sparse(3, {2: 5.0}),
        None,
        Vectors.dense(1, 2),
        SparseVector(2, {}),
    )
    dense = conform(vectors[1:], pa.list_(pa.float64()))
    assert dense.to_pylist() == [[0, 0, 5], None, [1, 2], [0, 0]]


def test_wide_sparse_vectors_are_cut_by_their_dense_size():
    batch = pa.record_batch([stored_vectors(*[SparseVector(1000, {7: 1.0})] * 100)], ["c0"])
    schema = arrow_schema("to_ray", T.StructType().add("v", VectorUDT()))
    blocks = list(cut_blocks([batch], schema, block_bytes=100_000))
    assert sum(block.num_rows for block in blocks) == 100
    assert max(block.nbytes for block in blocks) <= 100_000


def test_small_batches_are_gathered_in_order():
    batches = [pa.record_batch([pa.array(range(n, n + 10))], ["c0"]) for n in range(0, 100, 10)]
    blocks = list(cut_blocks(batches, pa.schema([("n", pa.int64())]), block_bytes=400))
    assert [block["n"].to_pylist() for block in blocks] == [[*range(50)], [*range(50, 100)]]


def test_a_null_struct_may_have_nulls_in_required_fields():
    required = pa.struct([pa.field("x", pa.int64(), nullable=False)])
    validity = pa.array([True, False]).buffers()[1]
    column = pa.Array.from_buffers(required, 2, [validity], children=[pa.array([1, None])])
    assert in_spark(column) == ("struct<x:bigint>", [{"x": 1}, None])


def test_blocks_with_different_inferred_types_agree_on_one():
    first = pa.RecordBatch.from_pydict({"n": [1], "s": [None], "p": [{"a": 1}]})
    second = pa.RecordBatch.from_pydict({"p": [{"b": "x"}], "n": [0.5], "s": ["x"], "new": [True]})
    schema = common_schema([first.schema, second.schema])
    assert [conform_batch(batch, schema).to_pylist()[0] for batch in (first, second)] == [
        {"n": 1.0, "s": None, "p": {"a": 1, "b": None}, "new": None},
        {"n": 0.5, "s": "x", "p": {"a": None, "b": "x"}, "new": True},
    ]


def test_blocks_whose_types_conflict_are_refused_by_name():
    with pytest.raises(ColumnError, match="'x': it is int64 in one block and string in another"):
        common_schema([pa.schema([("x", pa.int64())]), pa.schema([("x", pa.string())])])


def test_a_value_that_would_change_is_an_error_naming_the_column():
    with pytest.raises(ValueError, match="column 'n' does not fit double"):
        conform_batch(
            pa.RecordBatch.from_pydict({"n": [2**53 + 1]}), pa.schema([("n", pa.float64())])
        )


def test_every_arrow_column_that_spark_cannot_hold_is_named():
    wide, span = pa.list_(pa.decimal256(50, 0)), pa.month_day_nano_interval()
    schema, refused = wire_schema(pa.schema([("wide", wide), ("ok", pa.int8()), ("span", span)]))
    assert (schema.names, list(refused)) == (["ok"], ["wide", "span"])


@pytest.mark.parametrize("values", [[object(), object()], [1j, 2j], [1, "a"]])
def test_a_pandas_column_that_arrow_cannot_hold_is_named(values):
    _, refused = describe(pd.DataFrame({"fine": [1, 2], "odd": values}))
    assert list(refused) == ["odd"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (T.StructField("b", T.ArrayType(T.YearMonthIntervalType())), "'b': .* interval year"),
        (T.StructField("a", T.LongType()), "'a': more than one column"),
        (T.StructField("b", T.StructType().add("x", "long").add("x", "long")), "'b': .* 'x'"),
    ],
)
def test_spark_columns_that_ray_cannot_hold_are_named(second, message):
    with pytest.raises(ColumnError, match=message):
        arrow_schema("to_ray", T.StructType([T.StructField("a", T.LongType()), second]))


@pytest.mark.skipif(not hasattr(T, "VariantType"), reason="new in Spark 4")
def test_a_variant_is_told_from_a_struct_like_it_when_blocks_are_merged():
    own = T.StructType().add("value", "binary").add("metadata", "binary")

    def columns(variant, number):
        holder = T.StructType().add("v", variant).add("own", own).add("n", number)
        return T.StructType().add("x", T.ArrayType(holder))

    blocks = [columns(T.NullType(), "long"), columns(T.VariantType(), "integer")]
    merged = common_schema(wire_schema(arrow_schema("to_ray", it))[0] for it in blocks)
    assert spark_schema(merged) == columns(T.VariantType(), "long")
