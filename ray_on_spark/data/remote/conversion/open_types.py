"""Types that one batch's values leave open, and how the other batches settle them.

For example, the Python constant `0` has no width, and a column of nulls has no type. The block then
gets a type that is safe, and a note in the field's metadata says what is still open. `settled_type`
later decides from the notes of all blocks together.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.conversion.arrow_types import wire_type
from ray_on_spark.data.remote.conversion.arrow_values import conform
from ray_on_spark.data.remote.conversion.column_facts import holds, is_number

OPEN = b"ray_on_spark.open"  # the key of the note in a field's metadata, which is one of these:
WIDTH = b"width"  # Python numbers that the function computed, which may join a narrower column
WHOLE = b"whole"  # whole floats, made from integers that were floats only because of a null
BLANK = b"blank"  # only nulls, whose type a library may have chosen arbitrarily
ZONE = b"zone"  # plain `datetime64`, from a function that saw instants without their zone

_LEAST = b"least"  # beside WIDTH, the key of the narrowest type that holds the numbers
_WHY = {
    WHOLE: (
        "it was made from integers beside a null after they had become plain floats, as in "
        "np.asarray or pd.DataFrame, so its type is not known and it may be rounded. Compute on "
        'the arrays as they are given, use batch_format="pandas"'
    ),
    ZONE: (
        "it holds times with no zone, which may be instants in UTC or times on a wall clock. "
        'Return them as pa.array(times, pa.timestamp("us", "UTC")) or as pa.array(times)'
    ),
}


def type_note(field: pa.Field, column: Any) -> bytes | None:
    """The field's note, if the column's values still bear it out.

    They are checked again because Ray gives merged blocks the metadata of the first.
    """
    note = (field.metadata or {}).get(OPEN)
    if note == WHOLE and is_number(field.type):
        return note if pa.types.is_floating(field.type) and _is_whole(column) else None
    return None if note == WIDTH and not is_number(field.type) else note


def with_type_notes(schema: pa.Schema, block: pa.Table) -> pa.Schema:
    """Copies the block's notes to `schema`, which is its wire schema, and notes blank columns."""
    fields = list(schema)
    for place, field in enumerate(block.schema):
        is_blank = block[place].null_count == block.num_rows
        if note := BLANK if is_blank else type_note(field, block[place]):
            least = str(narrowest(block[place])) if note == WIDTH else ""
            fields[place] = fields[place].with_metadata({OPEN: note, _LEAST: least})
    return pa.schema(fields)


def settled_type(fields: list[pa.Field]) -> pa.DataType:
    """The type of a column, given its field in each block. Raises ValueError if there is none."""
    by_note = defaultdict(list)
    for field in fields:
        by_note[(field.metadata or {}).get(OPEN)].append(field)
    sure = [it.type for it in by_note[None] if not pa.types.is_null(it.type)]
    has_floats = any(holds(it, pa.types.is_floating) for it in sure)
    if by_note[ZONE] or (by_note[WHOLE] and not has_floats):
        raise ValueError(why_open(ZONE if by_note[ZONE] else WHOLE))
    constants = [it.metadata[_LEAST].decode() for it in by_note[WIDTH]]
    if not sure:
        constants = ["int64" if "int" in it else "double" for it in constants]
    kinds = [*sure, *map(pa.type_for_alias, constants), *(it.type for it in by_note[WHOLE])]
    try:
        return wire_type(widest(kinds or [it.type for it in fields]))
    except (pa.ArrowException, TypeError):
        first, *others = dict.fromkeys(str(it.type) for it in fields if it.type != pa.null())
        raise ValueError(f"it is {first} in one block and {others[-1]} in another") from None


def why_open(note: bytes) -> str:
    return f"{_WHY[note]}, or give to_spark a schema="


def require_settled(block: pa.Table, notes: tuple[bytes, ...]) -> None:
    """Raises if any column has one of these notes."""
    for field, column in zip(block.schema, block.columns, strict=True):
        if (note := type_note(field, column)) and note in notes:
            raise ValueError(f"column {field.name!r}: {why_open(note)}.")


def _is_whole(floats: Any) -> bool:
    return bool(pc.all(pc.equal(pc.floor(floats), floats)).as_py())


def narrowest(numbers: Any) -> pa.DataType:
    """The smallest type of the same kind that holds each of these numbers exactly."""
    values = numbers.drop_null().to_numpy()
    choices = (np.float32,) if values.dtype.kind == "f" else (np.int8, np.int16, np.int32)
    with np.errstate(over="ignore"):
        fitting = (it for it in choices if np.array_equal(values.astype(it), values, True))
        return pa.from_numpy_dtype(next(fitting, values.dtype))


def widest(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """A type that holds all of these types. Raises one of Arrow's errors if there is none."""
    schemas = [pa.schema([("it", it)]) for it in (pa.null(), *kinds)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def filled(kind: pa.DataType, old: pa.DataType | None) -> pa.DataType:
    """`kind`, with the types of `old` in the places that hold only nulls and so have no type."""
    if old is None or kind == old:
        return kind
    if pa.types.is_null(kind):
        return old
    if pa.types.is_map(kind) and pa.types.is_map(old):
        return pa.map_(filled(kind.key_type, old.key_type), filled(kind.item_type, old.item_type))
    if pa.types.is_list(kind) and pa.types.is_list(old):
        return pa.list_(kind.value_field.with_type(filled(kind.value_type, old.value_type)))
    if pa.types.is_struct(kind) and pa.types.is_struct(old):
        olds = {it.name: it.type for it in old}
        return pa.struct([it.with_type(filled(it.type, olds.get(it.name))) for it in kind])
    return kind


def ready_to_write(block: pa.Table, old_types: Mapping[str, pa.DataType]) -> pa.Table:
    """Settles a block's types by itself, since each block is written to a file of its own.

    A column of nulls takes the type that it had in Spark.
    """
    require_settled(block, (WHOLE, ZONE))
    for place, field in enumerate(block.schema):
        kind, column = filled(field.type, old_types.get(field.name)), block[place]
        if kind != field.type:
            column = pa.chunked_array([conform(it, kind) for it in column.chunks], kind)
        if kind != field.type or OPEN in (field.metadata or ()):
            block = block.set_column(place, field.name, column)
    return block


def with_types_of(block: pa.Table, first: pa.Schema) -> pa.Table:
    """Casts a block to the types of the first that was written. Raises if a value would change."""
    kinds = {it.name: it.type for it in first if not holds(it.type, pa.types.is_null)}
    for place, field in enumerate(block.schema):
        column, kind = block[place], kinds.get(field.name, field.type)
        if kind == field.type or isinstance(kind, pa.BaseExtensionType):
            continue
        with contextlib.suppress(pa.ArrowException):
            if column.null_count == len(column):
                column = pa.nulls(len(column), kind)
            else:
                widest([kind, field.type])  # which refuses text beside numbers, and the like
                cast = column.cast(kind)
                column = cast if cast.cast(field.type).equals(column) else column
        if column.type != kind:
            raise ValueError(
                f"column {field.name!r} is {kind} in one block and {field.type} in another, and "
                "their files could not be read together. Give it one type in the function."
            )
        block = block.set_column(place, field.name, column)
    return block
