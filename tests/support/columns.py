"""Seeded Spark columns of every type that crosses, with the values that go wrong."""

import datetime
import math
from decimal import Decimal

from pyspark.sql import types as T

UTC = datetime.timezone.utc
# The second instant of 1:30 falls in the hour that the session's zone repeats.
TIMES = [datetime.datetime(1901, 2, 3, 4, 5, 6, 7), datetime.datetime(2024, 11, 3, 1, 30)]
MIDNIGHT = datetime.datetime(2020, 1, 1)
LEAVES = [
    (T.LongType(), [-(2**63), 2**63 - 1, 2**53 + 1, 2**53]),
    (T.StringType(), ["", "é\0🙂"]),
    (T.DateType(), [datetime.date(1, 1, 1), datetime.date(9999, 12, 31)]),
    (T.BooleanType(), [True, False]),
    (T.ByteType(), [-128, 127]),
    (T.ShortType(), [-32768]),
    (T.IntegerType(), [2**31 - 1]),
    (T.FloatType(), [math.nan, 1.5, -math.inf]),
    (T.DoubleType(), [math.nan, -0.0, 5e-324]),
    (T.DecimalType(38, 10), [Decimal("9" * 28 + "." + "9" * 10), Decimal("-1e-10"), Decimal(0)]),
    (T.BinaryType(), [b"", b"\0\xff", b"a\0"]),
    (T.TimestampType(), [time.replace(tzinfo=UTC) for time in (*TIMES, MIDNIGHT)]),
    (T.TimestampNTZType(), [*TIMES, MIDNIGHT, datetime.datetime(2024, 3, 10, 2, 30)]),
    (T.DayTimeIntervalType(), [datetime.timedelta(days=-3, microseconds=1)]),
    (T.NullType(), [None]),
    (T.DecimalType(12, 2), [Decimal("1.10"), Decimal("-0.05")]),
]
ODD_NAMES = ["a.b", "`tick`", "with space", "名前", "UPPER", "upper ", "c0"]


def random_column(rng, depth, leaves=LEAVES):
    """A Spark type, and a function that makes a value of it."""
    kind = rng.choice(["leaf", "array", "map", "struct"]) if depth else "leaf"
    if kind == "leaf":
        return leaf_column(rng, *rng.choice(leaves))
    inner, make = random_column(rng, depth - 1, leaves)
    if kind == "array":
        return T.ArrayType(inner), or_null(rng, lambda: [make() for _ in range(rng.randrange(3))])
    if kind == "map":
        key, keys = rng.choice([*LEAVES[:3], LEAVES[4], LEAVES[11]])
        entries = or_null(rng, lambda: {k: make() for k in keys[: rng.randrange(3)]})
        return T.MapType(key, inner), entries
    other, make_other = random_column(rng, depth - 1, leaves)
    first, second = rng.sample(ODD_NAMES, 2)
    struct = T.StructType().add(first, inner).add(second, other)
    return struct, or_null(rng, lambda: (make(), make_other()))


def leaf_column(rng, data_type, values):
    return data_type, or_null(rng, lambda: rng.choice(values))


def or_null(rng, make):
    return lambda: None if rng.random() < 0.2 else make()


def random_table(rng, nested, rows, leaves=LEAVES):
    """A schema and rows: each leaf type, so many random ones, and last a unique `id`."""
    columns = [leaf_column(rng, *leaf) for leaf in leaves]
    columns += [random_column(rng, 3, leaves) for _ in range(nested)]
    names = ODD_NAMES + [f"column {n}" for n in range(len(ODD_NAMES), len(columns))]
    fields = [T.StructField(name, kind) for name, (kind, _) in zip(names, columns, strict=True)]
    schema = T.StructType(fields).add("id", T.LongType())
    return schema, [(*(make() for _, make in columns), number) for number in range(rows)]
