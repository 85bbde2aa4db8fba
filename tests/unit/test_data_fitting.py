"""Declared schemas: what fits, what is refused by name, and the formats that functions see."""

import datetime
import math
import pickle
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import Row
from pyspark.sql import types as T
from ray.data.extensions import ArrowTensorArray

from ray_on_spark.data.declared_schema import declare
from ray_on_spark.data.remote.conversion.batch_formats import FORMATS, Call, View
from ray_on_spark.data.remote.conversion.fitting import fit_batch
from ray_on_spark.data.schemas import arrow_schema, spark_schema
from ray_on_spark.errors import ColumnError
from tests.support.columns import LEAVES, MIDNIGHT, UTC, random_table
from tests.support.conversions import declared_batches

BYTE, INT, LONG, BOOLEAN = T.ByteType(), T.IntegerType(), T.LongType(), T.BooleanType()
FLOAT, DOUBLE, MONEY, TEXT = T.FloatType(), T.DoubleType(), T.DecimalType(5, 2), T.StringType()
DATE, INSTANT, WALL_CLOCK = T.DateType(), T.TimestampType(), T.TimestampNTZType()
POINT = T.StructType().add("a", BYTE, nullable=False).add("b", TEXT)
DAYS = T.DayTimeIntervalType(0, 0)
NOON = MIDNIGHT.replace(hour=12)


def declared(kind, nullable=True):
    """As it arrives on a worker."""
    schema = declare("map_in_ray", None, T.StructType().add("x", kind, nullable)).arrow
    return pickle.loads(pickle.dumps(schema))


def returned(result, schema):
    return declared_batches(lambda _: result, pa.RecordBatch.from_pydict({"x": [1]}), schema)


def shown(batch, batch_format):
    return Call(batch, View(batch_format)).batch()


def fitted(values, kind, nullable=True):
    schema = declared(kind, nullable)
    (batch,) = returned({"x": values}, schema)
    batch.validate(full=True)
    assert batch.schema == arrow_schema("to_ray", T.StructType().add("x", kind))
    return batch["x"].to_pylist()


@pytest.mark.parametrize("wrap", [list, pa.array])
@pytest.mark.parametrize(
    ("value", "kind", "result"),
    [
        (-128, BYTE, -128),
        (3.0, INT, 3),
        (-(2.0**63), LONG, -(2**63)),
        (True, INT, 1),
        (1, BOOLEAN, True),
        (0.0, BOOLEAN, False),
        (2**60, FLOAT, 2.0**60),
        (0.1, FLOAT, float(np.float32(0.1))),
        (math.inf, FLOAT, math.inf),
        (999.99, MONEY, Decimal("999.99")),
        (1e20, T.DecimalType(38, 10), Decimal(10**20)),
        (999, MONEY, Decimal(999)),
        (Decimal("1.500"), MONEY, Decimal("1.5")),
        (Decimal("7.0"), BYTE, 7),
        (Decimal("0.3"), DOUBLE, 0.3),
        (MIDNIGHT, DATE, MIDNIGHT.date()),
        (MIDNIGHT.date(), WALL_CLOCK, MIDNIGHT),
        ("é🙂", T.VarcharType(2), "é🙂"),
        (datetime.timedelta(days=-2), DAYS, datetime.timedelta(days=-2)),
        ([1.0, None], T.ArrayType(BYTE), [1, None]),
        ({"b": "z", "a": 1}, POINT, {"a": 1, "b": "z"}),
    ],
)
def test_a_value_that_stays_the_same_fits(wrap, value, kind, result):
    assert fitted(wrap([None, value]), kind) == [None, result]


@pytest.mark.parametrize("wrap", [list, pa.array])
@pytest.mark.parametrize(
    ("good", "bad", "kind", "message"),
    [
        (1, 128, BYTE, "tinyint: it holds 128"),
        (1.0, 1.5, LONG, "bigint: it holds 1.5"),
        (1.0, math.nan, LONG, "it holds nan"),
        (1.0, 2.0**63, LONG, "it holds 9.2"),
        (1.0, -1e30, INT, r"it holds -1e\+30"),
        (1.0, 1e39, FLOAT, r"it holds 1e\+39"),
        (1, 2**24 + 1, FLOAT, "it holds 16777217"),
        (1, 2**63 - 1, DOUBLE, "it holds 9223372036854775807"),
        (1, 2, BOOLEAN, "it holds 2"),
        (1, -1, BOOLEAN, "it holds -1"),
        (1, 1000, MONEY, r"decimal\(5,2\): it holds 1000"),
        (1.0, 1000.0, MONEY, "it holds 1000"),
        (1.0, 0.125, MONEY, "it holds 0.125"),
        (1.0, 1e-300, MONEY, "it holds 1e-300"),
        (1.0, math.nan, MONEY, "it holds nan"),
        (Decimal(1), Decimal("0.001"), MONEY, "it holds 0.001"),
        (Decimal(0), Decimal(4), T.DecimalType(38, 38), "it holds 4"),
        (Decimal(1), Decimal("1.5"), INT, "it holds 1.5"),
        (Decimal(1), Decimal(2**64 + 1), LONG, "it holds 18446744073709551617"),
        (Decimal(1), Decimal(2**53 + 1), DOUBLE, "it holds 9007199254740993"),
        (MIDNIGHT, NOON, DATE, "it holds 2020-01-01 12:00"),
        (None, NOON, INSTANT, "no time zone"),
        (None, NOON.replace(tzinfo=UTC), WALL_CLOCK, "has a time zone"),
        (None, MIDNIGHT.replace(tzinfo=UTC), DATE, "has a time zone"),
        (None, "1", INT, "it holds string"),
        (None, 1, TEXT, "it holds int64"),
        (None, 1, INSTANT, "it holds int64"),
        (None, b"a", TEXT, "it holds binary"),
        (None, 1, T.NullType(), "it holds int64"),
        (None, "ab", T.ArrayType(TEXT), "array<string>: it holds"),
        (None, [1], POINT, "it holds"),
        ("ab", "abc", T.VarcharType(2), r"varchar\(2\): it holds 'abc'"),
        (["ab"], ["abc"], T.ArrayType(T.CharType(2)), "at x.element .* 'abc'"),
        (datetime.timedelta(1), datetime.timedelta(1.5), DAYS, "interval day: it holds 1 day, 12"),
        ([1], [None], T.ArrayType(LONG, False), "at x.element .* NOT NULL"),
        (None, {"a": None, "b": ""}, POINT, "at x.a .* NOT NULL"),
        (None, [{"a": 300, "b": ""}], T.ArrayType(POINT), "at x.element.a .* 300"),
        (None, {"a": 1}, POINT, "'b' is missing"),
        (None, {"a": 1, "b": "", "c": 2}, POINT, "'c' is not declared"),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(wrap, good, bad, kind, message):
    with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
        fitted(wrap([good, None, good, bad, good]), kind)


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([1, 2.5], LONG, "2.5"),
        ([0.5, 2**53 + 1], DOUBLE, "9007199254740993"),
        ([2**70], LONG, str(2**70)),
        ([MIDNIGHT.date(), NOON], DATE, "12:00"),
        ([NOON.replace(tzinfo=UTC), NOON], INSTANT, "no time zone"),
        ([b"a", "a"], T.BinaryType(), "string"),
        ([object()], TEXT, "Arrow cannot hold"),
        ([np.array([2**53 + 1]), np.array([0.5])], T.ArrayType(DOUBLE), "9007199254740993"),
        ([{None: 1}], T.MapType(TEXT, INT), "x.key .* null"),
        ([{"k": 0.5}], T.MapType(TEXT, INT), "x.value .* 0.5"),
        ([{"k": None}], T.MapType(TEXT, INT, False), "x.value .* null"),
        ([{"abc": 1}], T.MapType(T.VarcharType(2), LONG), "x.key .* 'abc'"),
        ([[("k", 1), ("k", 2)]], T.MapType(TEXT, INT), "key 'k' twice"),
        ([pd.Series([NOON])], T.ArrayType(INSTANT), "no time zone"),
        ([["ab"]], T.MapType(TEXT, TEXT), "pairs"),
        (np.ones((2, 3)), DOUBLE, r"shape \(3,\)"),
        (np.array([np.nan]), LONG, "nan"),
        (np.array([2**63], np.uint64), LONG, str(2**63)),
        (pd.Series([NOON]), INSTANT, "no time zone"),
        (pa.array([1], pa.date64()), DATE, "it holds"),
        (pa.array([2**62], pa.timestamp("s")), WALL_CLOCK, "would change"),
        (ArrowTensorArray.from_numpy(np.full((1, 2), 0.5)), T.ArrayType(INT), "0.5"),
    ],
)
def test_no_conversion_bends_a_value_first(values, kind, message):
    with pytest.raises(ValueError, match=f"column 'x'.*{message}"):
        fitted(values, kind)


@pytest.mark.parametrize(
    ("values", "kind", "result"),
    [
        ([1, None, 2.0, np.int8(3), Decimal(4), pd.NA], LONG, [1, None, 2, 3, 4, None]),
        ([10**30, None], T.DecimalType(38, 0), [10**30, None]),
        (range(2), BYTE, [0, 1]),
        ([Row(b="z", a=1), (2, "y")], POINT, [{"a": 1, "b": "z"}, {"a": 2, "b": "y"}]),
        ([{1: 2}, [(3, 4)], {}], T.MapType(BYTE, BYTE), [[(1, 2)], [(3, 4)], []]),
        (np.array(["a\0b"]), TEXT, ["a\0b"]),
        (np.array([1.5], np.float16), DOUBLE, [1.5]),
        (np.arange(4).reshape(2, 2).T, T.ArrayType(FLOAT), [[0, 2], [1, 3]]),
        (np.ma.masked_equal([[1, 300]], 300), T.ArrayType(BYTE), [[1, None]]),
        (np.array([NOON, "NaT"], "M8[h]"), INSTANT, [NOON.replace(tzinfo=UTC), None]),
        (pd.Series([1, np.nan], index=[7, 3]), INT, [1, None]),
        (pd.Series(["a", np.nan], dtype=object), TEXT, ["a", None]),
        (pd.Series(["a", None], dtype="category"), TEXT, ["a", None]),
        (pa.array([1, 300]).dictionary_encode()[:1], BYTE, [1]),
        (pa.array([[300], [1]], pa.large_list(pa.int64()))[1:], T.ArrayType(BYTE), [[1]]),
        (pa.array(["a"], pa.large_string()), T.VarcharType(1), ["a"]),
        (pa.array([None], pa.string()), POINT, [None]),
        (pa.array([[]], pa.list_(pa.string())), T.ArrayType(INT), [[]]),
        (pa.array([1999], pa.duration("ns")), T.DayTimeIntervalType(), [pd.Timedelta(1, "us")]),
        (ArrowTensorArray.from_numpy(np.eye(2)), T.ArrayType(INT), [[1, 0], [0, 1]]),
    ],
)
def test_columns_fit_in_the_forms_that_people_make(values, kind, result):
    assert fitted(values, kind) == result


def test_not_null_is_checked_where_the_types_match():
    assert fitted(pa.array([1]), LONG, nullable=False) == [1]
    with pytest.raises(ValueError, match=r"column 'x'.*NOT NULL"):
        fitted(pa.array([1, None]), LONG, nullable=False)


def test_columns_are_matched_by_name_and_not_copied():
    schema = declare("f", None, T.StructType().add("a", LONG).add("b", T.ArrayType(DOUBLE))).arrow
    batch = pa.RecordBatch.from_pydict({"b": [[0.5]], "a": [1]})
    result = fit_batch(batch, schema)
    assert result.schema.names == ["a", "b"]
    for name in "ab":
        assert result[name].buffers()[-1].address == batch[name].buffers()[-1].address
    wrong = pa.RecordBatch.from_arrays([pa.array([1])] * 3, ["a", "a", "B"])
    with pytest.raises(ValueError, match="'a' is there twice, 'b' is missing, 'B' is not declared"):
        fit_batch(wrong, schema)


@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize("seed", range(12))
def test_an_identity_function_gives_back_the_source(seed, batch_format):
    leaves = list(LEAVES)
    if hasattr(T, "VariantType"):
        leaves.append((T.VariantType(), [(b"\0", b"\1\0\0", None)]))
    if hasattr(T, "TimeType"):
        leaves.append((T.TimeType(), [datetime.time(23, 59, 59, 999_999)]))
    schema, rows = random_table(random.Random(seed), nested=25, rows=9, leaves=leaves)
    whole = pa.RecordBatch.from_struct_array(
        pa.array(rows, pa.struct(arrow_schema("to_ray", schema)))
    )
    wanted = declare("f", None, schema)
    for batch in (whole, whole[1:3], whole[8:]):
        (back,) = declared_batches(lambda it: it, batch, wanted.arrow, batch_format)
        back.validate(full=True)
        assert [it.dataType for it in spark_schema(back.schema)] == [it.dataType for it in schema]
        for name in schema.names:
            text = repr(batch[name].to_pylist()).replace(", '__variant__': None", "")
            assert (name, repr(back[name].to_pylist())) == (name, text)


def test_what_a_function_is_shown_is_exact_and_its_own_to_change():
    big = 2**53 + 1
    columns = {"n": [big, None], "x": [0.5, 1.5], "v": [[1, 2], [3, 4]], "ragged": [[1], []]}
    batch = pa.RecordBatch.from_pydict(columns)
    arrays, frame = shown(batch, "numpy"), shown(batch, "pandas")
    assert repr(arrays["n"].tolist()) == repr([big, math.nan])
    assert (arrays["v"].shape, arrays["ragged"].shape) == ((2, 2), (2,))
    assert (frame["n"].dtype, frame["n"][0]) == ("Int64", big)
    for values in (arrays["n"], arrays["x"], arrays["v"], arrays["ragged"][0], frame["v"][0]):
        values[0] = 0
    frame.loc[0, "x"] = 0
    assert batch.to_pydict() == columns


def test_a_function_may_yield_batches_of_any_form():
    table = pa.table({"x": pa.chunked_array([[1], [2]])})
    results = iter([table, {}, pd.DataFrame(), {"x": []}, pd.DataFrame({"x": [3]}, index=[9])])
    assert [it["x"].to_pylist() for it in returned(results, declared(INT))] == [[1], [2], [3]]


@pytest.mark.parametrize("result", [None, np.ones(2), pa.array([1]), pd.Series([1]), [{"x": 1}]])
def test_a_result_that_is_no_batch_is_explained(result):
    with pytest.raises(TypeError, match="takes one batch and returns a batch"):
        list(returned(result, declared(INT)))


@pytest.mark.parametrize("batch_format", FORMATS)
def test_a_function_written_for_map_in_arrow_is_explained(batch_format):
    batches = shown(pa.RecordBatch.from_pydict({"x": [1]}), batch_format)
    with pytest.raises(TypeError, match="not an iterator of batches"):
        list(returned((batch for batch in batches), declared(INT)))


def test_columns_that_make_no_table_are_explained():
    schema = declare("f", None, T.StructType().add("a", TEXT).add("b", TEXT)).arrow
    with pytest.raises(TypeError, match="str for column 'b'"):
        list(returned({"a": ["x", "y"], "b": "xy"}, schema))
    with pytest.raises(ValueError, match=r"different lengths.*'b': 1"):
        list(returned({"a": ["x", "y"], "b": ["x"]}, schema))


@pytest.mark.parametrize(
    ("schema", "error", "message"),
    [
        (LONG, TypeError, "DDL text or a StructType"),
        (pa.schema([("x", pa.int8())]), TypeError, "DDL text or a StructType"),
        (" ", ColumnError, "no columns"),
        (T.StructType().add("a", INT).add("a", INT), ColumnError, "'a': more than one"),
        (T.StructType().add("a", T.YearMonthIntervalType()), ColumnError, "'a': .* interval year"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(schema, error, message):
    with pytest.raises(error, match=f"(?s)map_in_ray.*{message}"):
        declare("map_in_ray", None, schema)
