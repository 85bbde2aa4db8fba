import datetime

import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ray_on_spark.data.remote.conversion.arrow_types import wire_schema
from ray_on_spark.data.remote.conversion.arrow_values import conform_batch, pieces
from ray_on_spark.data.schemas import arrow_schema, spark_schema

NAMES = st.text("ab.` é", min_size=1, max_size=3)
KEYS = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint8(), st.integers(0, 255)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.string(), st.text(max_size=3)),
    (pa.large_string(), st.text(max_size=3)),
]
LEAVES = [
    *KEYS,
    (pa.bool_(), st.booleans()),
    (pa.float64(), st.floats(allow_nan=False)),
    (pa.large_binary(), st.binary(max_size=3)),
    (pa.decimal128(12, 3), st.decimals(-(10**8), 10**8, places=3)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("us", "+05:30"), st.just(datetime.datetime.fromisoformat("1960-01-01T01+00:00"))),
    (pa.null(), st.none()),
]


def list_of(kind, element):
    return kind(element[0]), st.lists(st.none() | element[1], max_size=3)


def map_of(key, item):
    entries = st.dictionaries(key[1], st.none() | item[1], max_size=3)
    return pa.map_(key[0], item[0]), entries.map(lambda found: list(found.items()))


def struct_of(fields):
    values = {name: st.none() | field[1] for name, field in fields.items()}
    types = [(name, field[0]) for name, field in fields.items()]
    return pa.struct(types), st.fixed_dictionaries(values)


def structs(inner):
    return st.dictionaries(NAMES, inner, min_size=1, max_size=3).map(struct_of)


TYPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(list_of, st.sampled_from([pa.list_, pa.large_list]), inner)
        | st.builds(map_of, st.sampled_from(KEYS), inner)
        | structs(inner)
    ),
    max_leaves=6,
)


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(structs(TYPES), st.integers(1, 500), st.data())
def test_any_schema_keeps_its_values_however_it_is_sliced(row, piece_bytes, data):
    row_type, row_values = row
    rows = data.draw(st.lists(row_values, max_size=6))
    batch = pa.RecordBatch.from_struct_array(pa.array(rows, row_type))

    schema, refused = wire_schema(batch.schema)
    arrived = [conform_batch(piece, schema) for piece in pieces(batch, piece_bytes)]
    table = pa.Table.from_batches(arrived, schema)

    table.validate(full=True)
    assert not refused
    assert table.to_pylist() == rows
    assert arrow_schema("to_ray", spark_schema(schema)) == schema
