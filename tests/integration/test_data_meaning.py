"""Columns keep their meaning through what people do in Ray Data, as they usually write it."""

import datetime
import math
import random
import time

import numpy as np
import pandas as pd
import pytest
import ray
import ray.data
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T
from ray.data.preprocessors import SimpleImputer

from ray_on_spark import map_in_ray, start_cluster, to_ray, to_spark
from ray_on_spark.data.remote.conversion.arrow_types import wire_schema
from ray_on_spark.data.remote.conversion.batch_formats import FORMATS
from ray_on_spark.data.schemas import spark_schema
from ray_on_spark.errors import ColumnError
from tests.support.columns import random_table
from tests.support.functions import (
    ROWS,
    differences,
    function_for,
    library,
    seeded_table,
    spelt,
    variants,
)
from tests.support.sparks import spark_session

IS_OLD_RAY = not hasattr(ray.data.aggregate, "AggregateFnV2")
NAN = math.nan
ZONES = ["America/Chicago", "Asia/Kathmandu", "Australia/Lord_Howe"]
ORDERS = """select * from values
    (1, timestamp'2024-03-01 08:30', date'2024-03-01', 1.5d, cast(1.1 as decimal(12,2)),
     9007199254740993),
    (2, null, null, null, null, null) as orders(id, at, day, score, price, big)
"""
FAR_TIMES = """select id, cast(text as timestamp) as at, cast(text as timestamp_ntz) as wall,
    cast(text as date) as day, array(cast(text as timestamp)) as ats,
    named_struct('at', cast(text as timestamp)) as holder,
    cast(text as timestamp) - timestamp'2000-01-01' as span, id as id2
    from values (0, '9999-12-31 23:59:59.999999'), (1, '1000-01-01'), (2, '2024-03-01 08:30'),
        (3, null) as t(id, text)
"""
VARIANTS = """select id, v, array(v, null) as vs, map('k', v) as by_key,
    if(id = 0, null, named_struct('v', v)) as holder, cast(null as variant) as never,
    named_struct('value', x'00', 'metadata', x'010000') as own
    from (select id, parse_json(text) as v from values
        (0, '{"a": [1, 2.50, "é"]}'), (1, 'null'), (2, null), (3, '7'), (4, '"x"') as t(id, text))
"""

needs_variant = pytest.mark.skipif(not hasattr(T, "VariantType"), reason="new in Spark 4")


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[3]") as session, start_cluster(session, max_workers=1, cpus=2):
        yield session


@pytest.fixture
def orders(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/Chicago")
    return spark.sql(ORDERS).coalesce(1)


def operations():
    """Each with the rows that it keeps. Made here, so that the functions travel by value."""

    def same(batch):
        return batch

    def odd_rows(batch):
        return {name: values[batch["id"] % 2 == 1] for name, values in batch.items()}

    class Model:
        def __call__(self, batch):
            yield batch

    return {
        "map_batches": (lambda ds: ds.map_batches(same), "true"),
        "small batches": (lambda ds: ds.map_batches(same, batch_size=3), "true"),
        "a mask": (lambda ds: ds.map_batches(odd_rows), "id % 2 = 1"),
        "a class": (lambda ds: ds.map_batches(Model, concurrency=1), "true"),
        "pandas": (lambda ds: ds.map_batches(same, batch_format="pandas"), "true"),
        "pyarrow": (lambda ds: ds.map_batches(same, batch_format="pyarrow"), "true"),
        "map": (lambda ds: ds.map(same), "true"),
        "filter": (lambda ds: ds.filter(lambda row: row["id"] != 4), "id != 4"),
        "sort": (lambda ds: ds.sort("id", descending=True), "true"),
        "groupby": (lambda ds: ds.groupby("id").map_groups(same), "true"),
        "materialize": (lambda ds: ds.materialize(), "true"),
    }


def from_arrow(spark, table, partitions):
    schema = spark_schema(wire_schema(table.schema)[0])
    rows = [tuple(row.values()) for row in table.to_pylist()]
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, partitions), schema)


def described(df):
    rows = df.where(f"id < {ROWS}").orderBy("id").collect()
    return {name: (kind, [spelt(row[name]) for row in rows]) for name, kind in df.dtypes}


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "rows"])
def test_a_cell_depends_on_nothing_but_itself_and_is_what_spark_sql_gives(spark, batch_format):
    def through_dataset(variant):
        df = from_arrow(spark, variant.table, -(-variant.table.num_rows // variant.batch_size))
        dataset, function = to_ray(df), function_for(batch_format, variant)
        if batch_format == "rows":
            return to_spark(dataset.map(function))
        return to_spark(dataset.map_batches(function, batch_format=batch_format, batch_size=None))

    seed = 2
    changes = variants(seeded_table(seed), seed)
    # This concerns only one call of the function, which test_data_contract.py covers.
    del changes["more columns read"]
    first = described(result := through_dataset(changes.pop("as it is")))
    found = {change: described(through_dataset(it)) for change, it in changes.items()}
    df = from_arrow(spark, (nulls := changes["a row of nulls"]).table, 1)
    if batch_format != "rows":
        function = function_for(batch_format, nulls)
        found["map_in_ray"] = described(
            map_in_ray(df, function, result.schema, batch_format=batch_format)
        )
    in_sql = [f"{sql} as `{name}`" for name, (_, sql) in library(batch_format).items() if sql]
    # Only what is moved has Spark's type too, since NumPy and Spark widen numbers differently.
    moved = [name for name, (_, sql) in library(batch_format).items() if sql in df.columns]
    found["SQL"] = first | {
        name: (kind if name in moved else first[name][0], cells)
        for name, (kind, cells) in described(df.selectExpr("id", *in_sql)).items()
    }
    wrong = [
        f"{change}:\n{text}" for change, it in found.items() if (text := differences(it, first))
    ]
    assert not wrong, "\n".join(wrong)


def assert_equal(back, source, key="id"):
    assert back.dtypes == source.dtypes
    found, wanted = (it.orderBy(key).collect() for it in (back, source))
    for place, name in enumerate(source.columns):
        assert (name, repr([it[place] for it in found])) == (
            name,
            repr([it[place] for it in wanted]),
        )


@pytest.mark.parametrize("seed", range(len(ZONES)))
def test_any_schema_in_any_zone_comes_back_equal_from_any_operations(spark, seed):
    rng = random.Random(seed)
    spark.conf.set("spark.sql.session.timeZone", ZONES[seed])
    schema, rows = random_table(rng, nested=12, rows=10)
    expected = spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), schema)
    dataset, choices = to_ray(expected), list(operations().values())
    dataset.context.default_hash_shuffle_parallelism = 2  # Ray's 200 are slow on few cores
    # The seeds share the operations out, so that each is run whatever is drawn.
    chosen = choices[seed :: len(ZONES)]
    for operate, kept in rng.sample(chosen, len(chosen)):
        dataset, expected = operate(dataset), expected.where(kept)
    assert_equal(to_spark(dataset), expected)


@pytest.mark.slow
def test_keys_and_extremes_keep_their_types_when_ray_aggregates_row_by_row(orders):
    count = ray.data.aggregate.AggregateFn(
        init=lambda _: 0, accumulate_row=lambda n, _: n + 1, merge=lambda a, b: a + b, name="n"
    )
    some = orders.where("id = 1")
    keys = ["at", "day", "id", "price"]
    grouped = to_ray(some).map_batches(lambda batch: batch).groupby(keys)
    assert_equal(to_spark(grouped.aggregate(count)), some.selectExpr(*keys, "1L as n"))
    latest = to_ray(some).groupby("id").max("at")
    if IS_OLD_RAY:
        with pytest.raises(Exception, match=r"'max\(at\)'.*only of numbers"):
            to_spark(latest)
    else:
        assert_equal(to_spark(latest), some.selectExpr("id", "at as `max(at)`"))


def test_a_changed_column_has_its_new_type_and_the_rest_still_join_their_source(orders):
    def enrich(batch):
        batch["id"] = batch["id"].astype(np.float64)
        batch["twice"] = batch["score"] * 2
        batch["due"] = batch["at"] + np.timedelta64(1, "h")
        return batch

    back = to_spark(to_ray(orders).map_batches(enrich))
    changed = ["double(id) as id", "score * 2 as twice", "at + interval 1 hour as due"]
    assert_equal(back, orders.selectExpr(changed[0], *orders.columns[1:], *changed[1:]))
    assert back.join(orders, ["at", "day", "price", "big"]).count() == 1


def test_times_beyond_nanoseconds_pass_through_pandas(spark):
    """pandas 1 holds only the years 1677 to 2262, and Ray 2.37 selects columns with pandas."""
    spark.conf.set("spark.sql.session.timeZone", "America/Chicago")
    df = spark.sql(FAR_TIMES).coalesce(1)
    dataset, names = to_ray(df), df.columns[:-1]

    def texts(frame):
        return frame.dtypes, frame.orderBy("id").selectExpr("string(struct(*))").collect()

    for size in (1, 4):  # alone, a time near today is shown in another dtype than the others
        options = {"batch_format": "pandas", "batch_size": size}
        assert texts(to_spark(dataset.map_batches(lambda it: it, **options))) == texts(df)
        assert texts(map_in_ray(df, lambda it: it, df.schema, **options)) == texts(df)
    assert texts(to_spark(dataset.select_columns(names))) == texts(df.select(names))
    assert texts(to_spark(dataset.drop_columns(["id2"]))) == texts(df.select(names))
    assert [it.year for it in dataset.to_pandas()["wall"][:3]] == [9999, 1000, 2024]


def test_a_block_of_nulls_takes_the_type_of_the_others_or_else_its_old_one(spark):
    def spell(row):
        return {"key": row["key"], "n": row["n"] and str(row["n"]), "none": row["none"]}

    key = "if(id < 3, null, 7) as key"
    df = spark.range(0, 4, 1, 2).selectExpr(key, "if(id < 2, null, id) as n", "date(null) as none")
    spelt = to_ray(df).map(spell).materialize()
    spelt.context.default_hash_shuffle_parallelism = 2
    back = to_spark(spelt.map_batches(lambda batch: batch, batch_size=4))
    assert_equal(back, df.withColumn("n", df.n.cast("string")), key="n")
    # Releases that group by sorting raise for any null key.
    if "sort" not in str(getattr(spelt.context, "shuffle_strategy", "sort")).lower():
        counts = to_spark(spelt.groupby("key").count())
        assert sorted(counts.collect(), key=str) == [(7, 1), (None, 3)]


def test_what_a_function_leaves_open_is_an_error_until_a_schema_settles_it(orders, tmp_path):
    def unwrap(batch):
        stamp = np.full(len(batch["id"]), np.datetime64("2024-03-01T14:30", "us"))
        return {"id": batch["id"], "stamp": stamp, "more": np.asarray(batch["n"]) + 1}

    df = orders.selectExpr("id", "at", "if(id = 1, 7, null) as n")
    dataset = to_ray(df).map_batches(unwrap).materialize()
    with pytest.raises(ColumnError, match=r"'stamp'.*no zone.*schema=.*'more'.*null.*schema="):
        to_spark(dataset)
    with pytest.raises(Exception, match="column 'stamp'"):
        dataset.write_parquet(str(tmp_path))
    with pytest.raises(ValueError, match="column 'more'"):
        dataset.take_all()
    back = to_spark(dataset, schema="id int, stamp timestamp, more int")
    assert_equal(back, df.selectExpr("id", "max(at) over () as stamp", "n + 1 as more"))


def test_a_dataset_from_elsewhere_becomes_exact_when_ours_joins_it(orders):
    other = ray.data.from_arrow(ray.get(to_ray(orders).to_arrow_refs()))
    both = other.union(to_ray(orders)).map_batches(lambda batch: batch)
    assert_equal(to_spark(both), orders.union(orders))


def test_an_async_class_keeps_types_in_batches_and_in_rows(orders):
    class Remote:
        async def __call__(self, item):
            return item

    class Twice:
        async def __call__(self, row):
            yield row
            yield row

    dataset = to_ray(orders).map_batches(Remote, concurrency=1).materialize()
    dataset = dataset.map(Remote, concurrency=1).materialize().flat_map(Twice, concurrency=1)
    assert_equal(to_spark(dataset), orders.union(orders))


def test_values_are_exact_wherever_they_leave(spark, orders, tmp_path):
    def step(batch):
        return {**batch, "big": batch["big"] + 1, "both": np.column_stack([batch["big"]] * 2)}

    big = 2**53 + 1
    dataset = to_ray(orders).map_batches(step).sort("id").materialize()
    assert [row["big"] for row in dataset.take_all()] == [big + 1, None]
    assert repr([row["both"].tolist() for row in dataset.take(2)]) == repr([[big] * 2, [NAN] * 2])
    (looped,) = dataset.iter_batches()
    for batch in (looped, dataset.take_batch()):
        assert (batch["big"][0], list(np.isnan(batch["score"]))) == (big + 1, [False, True])
    for frame in (dataset.take_batch(batch_format="pandas"), dataset.to_pandas()):
        assert frame["big"].tolist() == [big + 1, pd.NA]
    assert [row.both for row in to_spark(dataset).collect()] == [[big] * 2, [None] * 2]

    # A row function gives its second block only nulls, and each block is a file.
    rows = to_ray(orders, blocks=2).map(lambda row: {**row, "big": row["big"] and row["big"] + 1})
    expected = orders.withColumn("big", orders.big + 1)
    rows.write_parquet(str(tmp_path / "parquet"))
    assert_equal(spark.read.parquet(str(tmp_path / "parquet")), expected)
    dataset.select_columns(["id", "big"]).write_json(str(tmp_path / "json"))
    written = spark.read.json(str(tmp_path / "json"), "id int, big long")
    assert_equal(written, expected.select("id", "big"))


def test_a_dataset_is_exact_in_a_task_and_so_is_a_trainers_shard(orders):
    @ray.remote(num_cpus=0)
    def work(dataset, shard):
        shown = [batch["big"][0] for batch in shard.iter_batches()]
        return dataset.map_batches(lambda batch: batch).materialize(), shown

    dataset = to_ray(orders)
    (shard,) = dataset.copy(dataset).streaming_split(1)  # as Train does
    returned, shown = ray.get(work.remote(dataset, shard))
    assert shown == [2**53 + 1]
    assert_equal(to_spark(returned.map_batches(lambda batch: batch)), orders)


def test_a_block_of_constants_fits_in_with_the_numbers_that_were_moved(spark, tmp_path):
    df = spark.range(0, 6, 1, 3).selectExpr("id", "int(if(id < 3, id, null)) as n")
    expected = df.selectExpr("id", "coalesce(n, 0) as n")
    filled = to_ray(df).map(lambda row: {**row, "n": row["n"] or 0}).materialize()
    assert_equal(to_spark(filled.sort("id").map_batches(lambda it: it, batch_size=6)), expected)
    to_ray(df).map(lambda row: {"new": row["n"] or 0}).write_parquet(str(tmp_path))
    assert sorted(spark.read.parquet(str(tmp_path)).collect()) == sorted(
        expected.select("n").collect()
    )


def test_vectors_from_a_row_function_are_written_as_one_array(spark, tmp_path):
    vectors = to_ray(spark.range(0, 2, 1, 1)).map(lambda row: {"v": np.full(3, row["id"])})
    vectors.write_numpy(str(tmp_path), column="v")
    assert [np.load(it).tolist() for it in tmp_path.iterdir()] == [[[0] * 3, [1] * 3]]


def test_rays_imputer_puts_the_mean_among_integers(spark):
    df = spark.range(0, 3, 1, 1).selectExpr("id", "int(nullif(id, 2)) as n", "nullif(id, 0) as m")
    imputed = SimpleImputer(["n"]).fit_transform(to_ray(df))
    assert_equal(to_spark(imputed), df.selectExpr("id", "coalesce(double(n), 0.5d) as n", "m"))


def test_blocks_are_made_once_and_stay_in_order_when_the_first_is_the_slowest(spark, tmp_path):
    def first_comes_last(batch):
        with (tmp_path / str(batch["id"][0])).open("a") as calls:
            calls.write("called")
        while not (tmp_path / "2").exists():
            time.sleep(0.05)
        return batch

    dataset = to_ray(spark.range(0, 3, 1, 3)).materialize()
    slowed = dataset.map_batches(first_comes_last, batch_size=None, num_cpus=0.25)
    assert to_spark(slowed).collect() == [(0,), (1,), (2,)]
    assert [it.read_text() for it in tmp_path.iterdir()] == ["called"] * 3


def test_blocks_that_no_one_type_holds_are_refused_at_the_call(spark):
    df = spark.range(0, 2, 1, 2).selectExpr("id + 9007199254740993 as n", "id")
    mixed = to_ray(df).map(lambda row: {"n": row["n"] if row["id"] == 0 else 0.5})
    with pytest.raises(ColumnError, match="column 'n'"):
        to_spark(mixed)


def test_a_table_with_no_rows_gets_the_columns_that_its_functions_give(orders):
    class Model:
        def __init__(self, weight):
            self.weight = weight

        def __call__(self, batch):
            return {"key": batch["id"], "due": batch["at"], "more": batch["score"] * self.weight}

    none = to_ray(orders.limit(0))
    scored = none.map_batches(Model, fn_constructor_args=[2], concurrency=1)
    back = to_spark(scored.drop_columns(["key"]).filter(lambda row: row["more"] > 0))
    assert (back.dtypes, back.collect()) == ([("due", "timestamp"), ("more", "double")], [])
    for needs_a_row in (
        none.map_batches(lambda it: {"first": [it["id"][0]]}),
        none.map(lambda it: it),
    ):
        with pytest.raises(ColumnError, match=r"no rows.*schema="):
            to_spark(needs_a_row)
        assert to_spark(needs_a_row, schema="first int").dtypes == [("first", "int")]


def test_a_schema_reads_the_instants_of_sparks_own_parquet_as_spark_does(orders, tmp_path):
    orders.select("id", "at").write.parquet(str(path := tmp_path / "int96"))
    dataset = ray.data.read_parquet([str(it) for it in path.glob("*.parquet")])
    assert_equal(to_spark(dataset, schema="id int, at timestamp"), orders.select("id", "at"))


def test_what_only_sparks_types_say_comes_back_too(spark):
    columns = [
        "1 as id",
        "array(interval '3' day) as days",
        "interval '1:30' hour to minute as lag",
    ]
    if hasattr(T.StringType(), "collation"):
        columns.append("'a' collate UTF8_LCASE as word")
    df = spark.range(1).selectExpr(*columns)
    dataset = to_ray(df)
    assert_equal(to_spark(dataset.map_batches(lambda batch: batch)), df)
    later = datetime.timedelta(seconds=1)
    back = to_spark(dataset.map(lambda row: {**row, "lag": row["lag"] + later}))
    assert dict(back.dtypes)["lag"] == "interval day to second"
    assert back.first().lag == datetime.timedelta(minutes=90) + later


def test_a_dataset_is_rays_own_in_all_else(orders):
    dataset = to_ray(orders)
    assert (dataset.num_blocks(), dataset.count(), dataset.max("id")) == (1, 2, 2)
    assert isinstance(dataset, ray.data.dataset.MaterializedDataset)
    assert not isinstance(dataset.limit(1), ray.data.dataset.MaterializedDataset)


def through_declared(df, schema, batch_format="pyarrow"):
    return map_in_ray(df, lambda batch: batch, schema, batch_format=batch_format)


def test_spark_reads_any_schema_that_is_declared(spark):
    schema, rows = random_table(random.Random(0), nested=12, rows=10)
    df = spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), schema)
    assert_equal(through_declared(df, schema, batch_format="numpy"), df)


def test_declared_text_gives_its_names_labels_and_limits(spark):
    word = "string collate UTF8_LCASE" if hasattr(T.StringType(), "collation") else "string"
    df = spark.sql(
        "select 1L as id, 'ab' as `a.``b`, array(interval '3' day) as days, array('A') as words"
    )
    ddl = "id int not null comment 'key', `a.``b` varchar({}), days array<interval day>, words {}"
    back = through_declared(df, ddl.format(2, f"array<{word}>"))
    assert back.columns == df.columns
    assert [it for _, it in back.dtypes][:3] == ["int", "string", "array<interval day>"]
    assert back.schema["id"].metadata == {"comment": "key"}
    assert back.collect() == df.collect()
    assert back.where("words[0] = 'a'").count() == ("collate" in word)
    with pytest.raises(Exception, match=r"column 'a.`b' does not fit varchar\(1\)"):
        through_declared(df, ddl.format(1, "array<string>")).collect()
    with pytest.raises(ColumnError, match=r"cannot read the schema 'id lung'.*Spark said: \S"):
        to_spark(ray.data.range(1), schema="id lung")
    with pytest.raises(TypeError, match="Name each column"):
        to_spark(ray.data.range(1), schema="array<int>")


def test_a_declared_vector_is_a_vector(spark):
    schema = T.StructType().add("id", "long").add("v", VectorUDT())
    back = map_in_ray(
        spark.range(0, 1, 1, 1), lambda _: {"id": [0, 1], "v": [[1, 2.5], None]}, schema
    )
    assert back.collect() == [(0, Vectors.dense(1, 2.5)), (1, None)]


@needs_variant
def test_variants_come_back_as_variants_from_any_operations(spark):
    expected = spark.sql(VARIANTS).repartition(2)
    dataset = to_ray(expected)
    dataset.context.default_hash_shuffle_parallelism = 2
    assert_equal(to_spark(dataset), expected)
    for operate, kept in operations().values():
        dataset, expected = operate(dataset), expected.where(kept)
    assert_equal(to_spark(dataset), expected)


@needs_variant
def test_a_variant_stays_one_wherever_a_function_puts_it(spark):
    def move(row):
        return {"id": row["id"], "new": row["v"], "deep": [{"in": row["v"]}], "v": row["own"]}

    df = spark.sql(VARIANTS).coalesce(1)
    moved = df.selectExpr("id", "v as new", "array(named_struct('in', v)) as deep", "own as v")
    assert_equal(to_spark(to_ray(df).map(move)), moved)
    assert_equal(to_spark(to_ray(df.limit(0))), df.limit(0))


@needs_variant
@pytest.mark.parametrize("batch_format", FORMATS)
def test_a_variant_can_be_declared(spark, batch_format):
    df = spark.sql(VARIANTS).coalesce(1)
    ddl = ", ".join(f"{name} {kind}" for name, kind in df.dtypes)
    assert_equal(through_declared(df, ddl, batch_format=batch_format), df)
