"""Ordinary functions over seeded tables, and the changes to a table that must not affect them."""

import datetime
import math
import random
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

UTC = datetime.timezone.utc
BIG = 2**53 + 1
ROWS = 12
MORNING = datetime.datetime(2024, 3, 1, 14, 30)


def seeded_table(seed):
    """Some columns have no null, so that a row of nulls changes how they are shown."""
    rng = random.Random(seed)
    integers = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
    times = [MORNING + datetime.timedelta(hours=rng.randrange(-9999, 9999)) for _ in range(5)]
    kinds = {
        "n": (rng.choice(integers), range(-11, 12)),
        "k": (rng.choice(integers), range(1, 5)),
        "big": (pa.int64(), [4_000_000_001, 7, BIG, BIG + 2, -BIG, 2**62 + 1]),
        "mid": (pa.int64(), [4_000_000_001, 4_000_000_003, 7]),
        "x": (pa.float64(), [math.nan, 0.5, 2.0, 3.5, 9.0, -1.25]),
        "y": (rng.choice([pa.float32(), pa.float64()]), [math.nan, 0.25, 1.0, 4.0]),
        "z": (pa.float64(), [0.5, 1.5, 8.25]),
        "flag": (pa.bool_(), [True, False]),
        "word": (pa.string(), ["cat", "ox", "é"]),
        "price": (pa.decimal128(10, 2), [Decimal("1.10"), Decimal("-250.05"), Decimal(3)]),
        "at": (pa.timestamp("us", "UTC"), [it.replace(tzinfo=UTC) for it in times]),
        "wall": (pa.timestamp("us"), times),
        "ns": (pa.list_(rng.choice(integers)), [[1, None], [2, 3], [4], []]),
    }
    columns = {"id": pa.array(range(ROWS), pa.int64())}
    for place, (name, (kind, values)) in enumerate(kinds.items()):
        cells = [*values, *rng.choices(values, k=ROWS)][:ROWS]
        if (place + seed) % 2:
            cells[-3:] = [None] * 3
        rng.shuffle(cells)
        columns[name] = pa.array(cells, kind)
    return pa.table(columns)


class Variant(NamedTuple):
    table: pa.Table
    batch_size: int
    prefix: str = ""  # of each column's name
    reads_all: bool = False


def variants(table, seed):
    """The first is the table as it is."""
    nulls = {it.name: pa.nulls(1, it.type) for it in table.schema} | {"id": pa.array([ROWS])}
    renamed = table.rename_columns([f"new {it}" for it in table.column_names])
    return {
        "as it is": Variant(table, ROWS),
        "a row of nulls": Variant(pa.concat_tables([table, pa.table(nulls)]), ROWS + 1),
        "other batches": Variant(table, [1, 2, 5][seed % 3]),
        "other names": Variant(renamed, ROWS, prefix="new "),
        "more columns read": Variant(table, ROWS, reads_all=True),
    }


def library(batch_format):
    """By the name of its result: a function of the columns, and the same in SQL if there is one.

    Made here, so that they travel by value.
    """
    hour = datetime.timedelta(hours=1)

    def scaled(*columns):
        from sklearn.preprocessing import StandardScaler

        fitted = StandardScaler().fit([[0.0] * len(columns), [3.0] * len(columns)])
        return fitted.transform(np.column_stack(columns))[:, 0]

    def sorted_and_back(column, key):
        order = np.argsort(key, kind="stable")
        return column[order][np.argsort(order)]

    def set_where(column, mask, value):
        column = column.copy()
        column[mask] = value
        return column

    def merged(c, name):
        left = pd.DataFrame({"id": c["id"], "it": c[name]})
        right = pd.DataFrame({"id": range(ROWS + 1)[::-1], "other": 1})
        return right.merge(left, on="id").sort_values("id")["it"].array

    moved = ("n", "big", "x", "y", "flag", "word", "price", "at", "wall", "ns")
    common = {
        "sum": (lambda c: c["n"] + c["k"], "n + k"),
        "product": (lambda c: c["x"] * c["y"], "x * y"),
        "mixed": (lambda c: c["x"] + c["n"], "x + n"),
        "half": (lambda c: c["n"] / 2, "n / 2"),
        "next": (lambda c: c["big"] + 1, "big + 1"),
        "hash": (lambda c: c["mid"] * 1_000_000_007 % 1000, "mid * 1000000007 % 1000"),
        "twice": (lambda c: c["price"] * 2, "price * 2"),
    }
    if batch_format == "rows":

        def unless_null(function):
            def guarded(c):
                try:
                    return function(c)
                except TypeError:
                    return None

            return guarded

        return {
            **{name: (unless_null(it), sql) for name, (it, sql) in common.items()},
            **{f"moved {it}": (lambda c, it=it: c[it], it) for it in moved},
            "filled": (lambda c: c["n"] or 0, "coalesce(n, 0)"),
            "later": (lambda c: c["at"] and c["at"] + hour, "at + interval 1 hour"),
            "pair": (lambda c: {"n": c["n"], "y": c["y"]}, "struct(n, y)"),
        }
    common |= {
        "double": (lambda c: c["n"].astype("float64"), "double(n)"),
        "single": (lambda c: c["x"].astype("float32"), "float(x)"),
        "tanh": (lambda c: np.tanh(c["y"]), "tanh(y)"),
        "above": (lambda c: c["n"] > 3, "n > 3"),
        "both": (lambda c: (c["n"] > 3) & c["flag"], "n > 3 and flag"),
    }
    if batch_format == "pandas":
        return {
            **common,
            **{f"merged {it}": (lambda c, it=it: merged(c, it), it) for it in moved},
            # In these two, pandas itself takes a NaN for missing.
            "mixed": (lambda c: c["z"] + c["n"], "z + n"),
            "tanh": (lambda c: np.tanh(c["z"]), "tanh(z)"),
            # Arrow's dtypes have no `%`.
            "hash": (
                lambda c: (it := c["mid"] * 1_000_000_007) - it // 1000 * 1000,
                common["hash"][1],
            ),
            "sorted": (lambda c: c["big"].sort_values().sort_index(), "big"),
            "where": (lambda c: c["n"].where(c["id"] > 5, 0), "if(id > 5, n, 0)"),
            "filled": (lambda c: c["n"].fillna(0), "coalesce(n, 0)"),
            "later": (lambda c: c["at"] + hour, "at + interval 1 hour"),
            "scaled": (lambda c: scaled(c["z"].astype(float)), "(z - 1.5) / 1.5"),
        }
    return {
        **common,
        **{f"copied {it}": (lambda c, it=it: c[it].copy(), it) for it in moved},
        **{f"sorted {it}": (lambda c, it=it: sorted_and_back(c[it], c["z"]), it) for it in moved},
        **{f"rolled {it}": (lambda c, it=it: np.roll(np.roll(c[it], 1), -1), it) for it in moved},
        **{
            f"joined {it}": (lambda c, it=it: np.concatenate([c[it][:1], c[it][1:]]), it)
            for it in moved
        },
        **{f"looped {it}": (lambda c, it=it: list(c[it]), it) for it in ("n", "big", "x", "y")},
        "where": (lambda c: np.where(c["n"] > 5, 5, c["n"]), "if(n > 5, 5, n)"),
        "either": (lambda c: np.where(np.isnan(c["n"]), c["big"], c["n"]), "coalesce(n, big)"),
        "filled": (lambda c: np.nan_to_num(c["n"]), "coalesce(n, 0)"),
        "set": (lambda c: set_where(c["n"], c["n"] < 0, 0), "if(n < 0, 0, n)"),
        "clipped": (lambda c: np.clip(c["n"], 0, 5), "if(n < 0, 0, if(n > 5, 5, n))"),
        "root": (lambda c: np.sqrt(c["x"] - 3), "sqrt(x - 3)"),
        "log": (lambda c: np.log(c["y"]), "ln(y)"),
        "truncated": (lambda c: c["z"].astype("int32"), "int(z)"),
        "as text": (lambda c: c["big"].astype(str), "string(big)"),
        "as number": (lambda c: c["price"].astype(float), "double(price)"),
        "counted": (lambda c: (c["n"] > 3).astype("int32"), "int(n > 3)"),
        "is cat": (lambda c: c["word"] == "cat", "word = 'cat'"),
        "stacked": (lambda c: np.column_stack([c["n"], c["big"]]), "array(n, big)"),
        "stacked floats": (lambda c: np.stack([c["x"], c["n"]], axis=1), "array(x, n)"),
        "row sum": (lambda c: np.column_stack([c["x"], c["y"]]).sum(axis=1), "x + y"),
        "row max": (lambda c: np.column_stack([c["z"], c["n"]]).max(axis=1), None),
        "weighted": (lambda c: np.column_stack([c["z"], c["n"]]) @ [2.0, 1.0], "z * 2 + n"),
        "later": (lambda c: c["at"] + np.timedelta64(1, "h"), "at + interval 1 hour"),
        "hours": (
            lambda c: (c["at"] - c["at"]) / np.timedelta64(1, "h"),
            "if(at is null, null, 0)",
        ),
        "scaled": (lambda c: scaled(c["z"], c["n"]), "(z - 1.5) / 1.5"),
    }


def function_for(batch_format, variant):
    """One that gives `id`, and a column for each function in the library."""
    chosen = {name: it for name, (it, _) in library(batch_format).items()}
    prefix, reads_all = variant.prefix, variant.reads_all

    class Columns:
        def __init__(self, batch):
            self.batch = batch

        def __getitem__(self, name):
            return self.batch[prefix + name]

    def function(batch):
        for name in list(batch) if reads_all else ():
            assert batch[name] is batch[name] or batch_format == "pandas"
        columns = Columns(batch)
        with np.errstate(invalid="ignore"):
            return {"id": columns["id"]} | {name: it(columns) for name, it in chosen.items()}

    return function


def spelt(value):
    """Text that tells a null from a NaN, and forgives the last digits of a float."""
    if hasattr(value, "asDict"):
        value = value.asDict()
    if isinstance(value, dict):
        return spelt(list(value.values()))
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    if isinstance(value, float | Decimal):
        return str(int(value)) if value == value and value % 1 == 0 else f"{float(value):.5g}"
    return str(value)


def differences(found, wanted):
    """Between two results, each a type and cells by column."""
    return "\n".join(
        f"{it}: {found[it]}\nnot {wanted[it]}" for it in wanted if found[it] != wanted[it]
    )
