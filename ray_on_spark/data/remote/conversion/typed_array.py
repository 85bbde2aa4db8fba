"""NumPy arrays that keep their nulls and their type through whatever a function does to them.

NumPy has no null. So a null is shown as a NaN with a "mark" in its bits, which goes wherever the
cell goes. Integers beside a null must then be stored as floats, and an instant without its zone. A
`TypedArray` records the "true" type that such values stand for, and computes as they would.

Most operations here take three steps: `split` an array into true values and a mask of nulls, let
NumPy compute, and put the nulls back with `joined`. An array is "recast" if its dtype is not the
true one.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

# The marks are in the high bits, which a cast to a narrower float keeps. INTEGER_NULL is a NULL
# that also says that the cells around it were integers. STORED_NAN is a NaN that was in the table,
# as opposed to the unmarked ones that pandas makes to mean "missing".
NULL, INTEGER_NULL, STORED_NAN = np.array(
    [0x7FFDA5A0 << 32, 0x7FFDA5A1 << 32, 0x7FFA5A50 << 32], np.uint64
).view(np.float64)
ROUNDED = (
    "NumPy holds its integers as floats beside a null, which rounds those above 2**53. Compute a "
    'new array from the one that was given, or use batch_format="pandas" or "pyarrow"'
)

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
# These ufuncs handle NaN themselves, so they must be shown each null as one.
_SEE_NAN = {"isnan", "isnat", "isfinite", "isinf", "fmin", "fmax"}
# The operand that decides the result even if the other is null.
_DECIDED_BY = {"logical_and": False, "bitwise_and": False, "logical_or": True, "bitwise_or": True}
# NumPy implements these through the array's methods, so they need no help, and views stay views.
_BY_METHODS = {
    *("reshape", "ravel", "squeeze", "transpose", "swapaxes", "moveaxis", "expand_dims", "flip"),
    *("atleast_1d", "atleast_2d", "take", "take_along_axis", "repeat", "tile", "roll", "astype"),
    *("split", "array_split", "shape", "ndim", "size", "may_share_memory", "shares_memory"),
}
_JOINING = {
    *("concatenate", "stack", "hstack", "vstack", "column_stack", "append", "copy", "where"),
    *("compress", "delete", "insert", "broadcast_to"),
}
_WRITING = {
    *("copyto", "place", "put", "putmask", "put_along_axis", "fill_diagonal"),
    *("save", "savez", "savez_compressed", "savetxt"),
}


def has_mark(floats: Any, mark: Any, bits: int = 16) -> Any:
    """Which cells carry the mark. It takes `bits=20` to tell `INTEGER_NULL` from `NULL`."""
    if floats.dtype != np.float64:
        if not np.count_nonzero(nan := np.asarray(np.isnan(floats))):
            return nan
        bits = min(bits, np.finfo(floats.dtype).nmant)
        floats = floats.astype(np.float64)
    mask = np.uint64(((1 << (11 + bits)) - 1) << (52 - bits))  # the exponent and `bits` more
    return np.asarray(floats.view(np.uint64) & mask == mark.view(np.uint64) & mask)


def is_large(numbers: Any) -> bool:
    """Whether any of these integers is too large for a double to be sure to hold it."""
    return bool(numbers.size and (numbers.max() >= 2.0**53 or numbers.min() <= -(2.0**53)))


def split(array: Any) -> tuple[Any, Any]:
    """Returns the true values as a plain array, and the mask of nulls.

    A null among integers or booleans is replaced by a value that is safe to compute with.
    """
    plain = np.asarray(array)
    if np.ma.isMaskedArray(array):
        values, nulls = split(plain)
        return values, nulls | np.ma.getmaskarray(array)
    true_dtype = getattr(array, "true_dtype", plain.dtype)
    if true_dtype == plain.dtype and plain.dtype.kind == "f":
        return plain, has_mark(plain, NULL)
    if plain.dtype.kind in "mM":
        return plain, np.asarray(np.isnat(plain))
    if plain.dtype.kind not in "fO":
        return plain, np.zeros(plain.shape, bool)
    if plain.dtype == object and true_dtype.kind not in "iu":
        nulls = np.array([cell is None for cell in plain.flat], bool).reshape(plain.shape)
    else:
        nulls = np.asarray(plain != plain)
    if true_dtype.kind == "O":
        return plain, nulls
    filled = np.where(nulls, true_dtype.kind != "b", plain)
    if plain.dtype != object and is_large(filled):
        raise ValueError(f"column {array.column!r} is no longer exact: {ROUNDED}")
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not np.count_nonzero((values := filled.astype(true_dtype)) != filled):
            return values, nulls
    return plain, nulls  # the function has written other values into it, such as a mean


def hidden_nulls(array: Any) -> Any:
    """The array's `hidden` mask (see `TypedArray`), or False if it has none."""
    hidden = getattr(array, "hidden", None)
    return np.False_ if hidden is None else hidden


def joined(
    values: Any, nulls: Any, column: str = "", arrow_type: Any = None, hidden: Any = np.False_
) -> Any:
    """The reverse of `split`. It may write to `values`.

    The result is a plain array if there is nothing to record: no null, no NaN and no Arrow type.
    """
    values = np.asarray(values)
    kind, stored = values.dtype.kind, values
    if kind not in "iufmMO":
        nulls, hidden = np.False_, hidden | nulls
    has_nulls, has_hidden = np.count_nonzero(nulls), np.count_nonzero(hidden)
    if not (has_nulls or has_hidden or arrow_type is not None or _has_nan(values)):
        return values
    if has_nulls and kind in "iu":
        stored = values.astype(object if is_large(values[~nulls]) else np.float64)
        stored[nulls] = float(INTEGER_NULL)
    elif has_nulls:
        stored[nulls] = {"f": NULL, "O": None}.get(kind, "NaT")
    array = stored.view(TypedArray)
    array.true_dtype, array.column, array.arrow_type = values.dtype, column, arrow_type
    array.hidden = np.broadcast_to(hidden, values.shape).copy() if has_hidden else None
    return array


class TypedArray(np.ndarray):
    """An array that knows its true type, and propagates nulls through NumPy's operations."""

    true_dtype: Any  # the dtype that it would have if no cell were null
    arrow_type: Any  # where the dtype does not say it: a time's zone, or the type of objects
    # Booleans and text have no spare value for a null. They, and what is computed from them, show
    # what plain NumPy would give. This mask, or None, says which cells are null once returned.
    hidden: Any
    column: str  # the column that it was made from, for error messages

    def __array_finalize__(self, parent: Any) -> None:
        is_alike = isinstance(parent, TypedArray) and parent.dtype == self.dtype
        self.true_dtype = parent.true_dtype if is_alike else self.dtype
        self.arrow_type = parent.arrow_type if is_alike else None
        self.hidden = None
        self.column = getattr(parent, "column", "")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        call, outs = getattr(ufunc, method), options.get("out", ())
        is_python = ufunc.ntypes == 1 and "O" in ufunc.types[0]  # from `vectorize`
        if is_python or method == "at" or any(map(_is_foreign, (*inputs, *outs))):
            return call(*_mapped(np.asarray, inputs), **_mapped(np.asarray, options))
        options.pop("out", None)
        written = options.pop("where", True) if method == "__call__" else True
        if method == "__call__" and not ufunc.signature and ufunc.__name__ not in _SEE_NAN:
            results = _elementwise(ufunc, inputs, options)
        else:
            results = _on_floats(call, inputs, options)
        for out, result in zip(outs, results if ufunc.nout > 1 else [results], strict=False):
            _write(out, result, written, self.column)
        return (outs if ufunc.nout > 1 else outs[0]) if outs else results

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        is_like = name.endswith("_like") and options.get("dtype") is None
        if is_like or (name in _BY_METHODS and self.hidden is None):
            return super().__array_function__(function, types, args, options)
        if name == "sort":  # which may write plain NaNs over the marked ones
            axis = (*args, options.get("axis", -1))[1]
            array = args[0].ravel() if axis is None else args[0]
            axis = -1 if axis is None else axis
            return np.take_along_axis(array, np.argsort(array, axis, "stable"), axis)
        if name in _WRITING or options.get("out") is not None or any(map(callable, args[:2])):
            return function(*_mapped(np.asarray, args), **_mapped(np.asarray, options))
        if name == "nan_to_num" and (*args, options.get("copy"))[1] is False:
            rest = {key: it for key, it in options.items() if key != "copy"}
            args[0][...] = function(args[0], True, *args[2:], **rest)
            return args[0]
        if name == "where":  # a null condition is false, as in SQL
            args = (_mapped(_filled, args[0]), *args[1:])
        return _on_floats(function, args, options, name in _JOINING or name in _BY_METHODS)

    def __getitem__(self, key: Any) -> Any:
        key = _mapped(_filled, key)
        part = super().__getitem__(key)
        if self.true_dtype.kind == "O" and not (
            self.hidden is not None and np.ndim(self.hidden[key])
        ):
            return part  # its cells may be arrays themselves
        if not isinstance(part, np.ndarray):
            is_integer = self.true_dtype.kind in "iu" and part == part and part % 1 == 0
            return self.true_dtype.type(part) if is_integer else part
        if self.hidden is not None:
            part.hidden = self.hidden[key]
        elif self.true_dtype != self.dtype and not np.may_share_memory(part, self):
            values, nulls = split(part)
            return part if nulls.any() else values
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key := _mapped(_filled, key), value)
        if self.hidden is not None:
            self.hidden[key] = hidden_nulls(value)

    def __pow__(self, exponent: Any) -> Any:
        """On floats, NumPy turns `** 0.5` and `** -1` into functions with other result types."""
        is_recast = self.true_dtype != self.dtype
        return np.power(self, exponent) if is_recast else super().__pow__(exponent)

    def __iter__(self) -> Iterator[Any]:
        if self.ndim != 1:
            return (self[row] for row in range(len(self)))
        if self.true_dtype.kind not in "iu" or self.true_dtype == self.dtype:
            return iter(np.asarray(self))
        return (INTEGER_NULL if null else value for value, null in zip(*split(self), strict=True))

    def tolist(self) -> Any:
        is_recast = self.true_dtype.kind in "iu" and self.true_dtype != self.dtype
        return (_stored(self, object) if is_recast else np.asarray(self)).tolist()

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        values, nulls = split(self)
        if (kind := np.dtype(dtype).kind) in "US":
            words = np.where(nulls, "None" if self.dtype == object else "nan", values.astype(dtype))
            cast = words.astype(dtype)
        else:
            present = values[~nulls].astype(dtype)
            cast = np.zeros(self.shape, present.dtype)
            cast[~nulls] = present
        zone = _zone([self]) if kind == "M" else None
        return joined(cast, nulls, self.column, zone, hidden_nulls(self))

    def sort(self, axis: int = -1, *args: Any, **options: Any) -> None:
        self[...] = np.sort(self, axis)

    @property
    def __arrow_array__(self) -> Callable[..., pa.Array]:
        """Exists only where Arrow would guess wrong, since Arrow then refuses a `mask=`."""
        kind, (values, nulls) = self.arrow_type, split(self)
        if self.dtype == np.dtype("M8[us]") and getattr(kind, "tz", None):
            array = pa.array(values).view(kind)
        elif hasattr(kind, "precision") or (self.dtype == object and values.dtype.kind in "iu"):
            array = pa.array(values, kind, mask=nulls)
        else:
            raise AttributeError("__arrow_array__")
        return lambda type=None: array if type is None else array.cast(type)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        if self.true_dtype.kind != "O":
            return self.copy()
        cells = copy.deepcopy(np.asarray(self), memo)
        return joined(cells, np.False_, self.column, self.arrow_type)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # the unpickler may lack this class

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


class FloatsWithNan(np.ndarray):
    """The floats of a pandas column with a real NaN. It only keeps the marks through ufuncs."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        inputs, options = _mapped(np.asarray, (inputs, options), FloatsWithNan)
        result = getattr(ufunc, method)(*inputs, **options)
        is_new = method == "__call__" and not ufunc.signature and "out" not in options
        if not (is_new and type(result) is np.ndarray and result.dtype.kind == "f"):
            return result
        _mark_again(result, inputs)
        return result.view(FloatsWithNan)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _mark_again(result: Any, operands: Any) -> None:
    """Restores the marks of the operands in the result's NaNs.

    Some of NumPy's loops, such as that of tanh, make a new NaN. And given two NaNs, a processor may
    keep either.
    """
    floats = [it for it in operands if isinstance(it, np.ndarray) and it.dtype.kind == "f"]
    if (nan := np.isnan(result)).any():
        for mark, values in itertools.product((STORED_NAN, NULL), floats):
            result[nan & has_mark(values, mark)] = mark


def _moving(name: str) -> Callable[..., Any]:
    """Wraps a method of ndarray that only rearranges cells, so that `hidden` follows them."""

    def method(self: TypedArray, *args: Any, **options: Any) -> Any:
        args = _mapped(_filled, args)
        moved = getattr(np.ndarray, name)(self, *args, **options)
        if self.hidden is not None and isinstance(moved, TypedArray):
            moved.hidden = getattr(self.hidden, name)(*args, **options)
        return moved

    return method


def _computing(name: str) -> Callable[..., Any]:
    """Wraps a method of ndarray that combines several cells."""
    return lambda *args, **options: _on_floats(getattr(np.ndarray, name), args, options)


for _name in ("copy", "reshape", "ravel", "flatten", "squeeze", "transpose", "take", "repeat"):
    setattr(TypedArray, _name, _moving(_name))
for _name in ("mean", "std", "var", "round", "dot", "argsort", "argmin", "argmax", "searchsorted"):
    setattr(TypedArray, _name, _computing(_name))
TypedArray.T = property(TypedArray.transpose)


def _elementwise(ufunc: Any, inputs: Any, options: Any) -> Any:
    """Runs a ufunc on the true values. A result is null wherever an operand is."""
    name, typed = ufunc.__name__, [it for it in inputs if isinstance(it, TypedArray)]
    if name in _COMPARISONS and (inputs[0] is inputs[1] or any(it is None for it in inputs)):
        return ufunc(*_mapped(np.asarray, inputs), **options)  # a test for nulls
    parts = [split(it) if isinstance(it, np.ndarray | float) else (it, np.False_) for it in inputs]
    operands = [
        _with_stand_ins(*part) if isinstance(it, np.ndarray) else it
        for it, part in zip(inputs, parts, strict=True)
    ]
    if any(
        isinstance(it, TypedArray) and it.dtype == object and it.size and nulls.all()
        for it, (_, nulls) in zip(inputs, parts, strict=True)
    ):
        if name not in _COMPARISONS and typed[0].true_dtype.kind == "O":
            return np.full(np.broadcast_shapes(*map(np.shape, inputs)), None)
        if typed[0].true_dtype.kind == "O":  # None has no order, and no result will be seen
            ufunc = np.equal
    results = ufunc(*operands, **_mapped(np.asarray, options))

    def finished(result: Any) -> Any:
        result = np.asarray(result)
        nulls, hidden = np.zeros(result.shape, bool), np.False_
        for operand, (_, operand_nulls) in zip(inputs, parts, strict=True):
            nulls |= operand_nulls
            hidden = hidden | hidden_nulls(operand)
        if name in _COMPARISONS:
            result[nulls] = name == "not_equal"  # what a NaN gives
        elif name in _DECIDED_BY and result.dtype == bool:  # null or true is true, as in SQL
            nulls, hidden = nulls | hidden, np.False_
            for operand, (values, operand_nulls) in zip(inputs, parts, strict=True):
                is_other = np.asarray(values, bool) != _DECIDED_BY[name]
                nulls &= operand_nulls | hidden_nulls(operand) | is_other
        elif result.dtype.kind == "f" and np.count_nonzero(np.isnan(result) & ~nulls):
            _mark_again(result, operands)
        vectors = typed[0].arrow_type if typed[0].ndim == result.ndim > 1 else None
        arrow_type = _zone(typed) if result.dtype.kind == "M" else vectors
        return _unboxed(joined(result, nulls, typed[0].column, arrow_type, hidden))

    return tuple(map(finished, results)) if ufunc.nout > 1 else finished(results)


def _on_floats(function: Any, args: Any, options: Any, is_joining: bool = False) -> Any:
    """Runs a function that combines several cells, and so must see each null as a NaN.

    It also runs it with a number in the place of each null. That result, the `model`, shows the
    type that the result would have without nulls, and which of its NaNs the nulls have caused.
    `is_joining` says that the function only rearranges cells, as `concatenate` does.
    """
    arrays: list[Any] = []
    _mapped(arrays.append, (args, options), np.ndarray | np.generic | int)
    typed = [it for it in arrays if isinstance(it, TypedArray)]

    def run(convert: Callable[[Any], Any]) -> Any:
        return function(*_mapped(convert, args), **_mapped(convert, options))

    def is_recast(array: TypedArray) -> bool:
        kind = array.true_dtype.kind
        return array.true_dtype != array.dtype and (kind in "iu" or is_joining)

    model, working = None, np.float64
    if any(is_recast(it) or (it.dtype.kind == "f" and split(it)[1].any()) for it in typed):
        with np.errstate(all="ignore"), contextlib.suppress(ValueError, TypeError):
            model = run(_filled)
    if any(map(is_recast, typed)):
        _mapped(arrays.append, model, np.ndarray | np.generic)
        values = [split(it)[0] for it in arrays]
        if getattr(model, "dtype", None) == np.dtype(object):
            working = object
        elif any(it.dtype.kind in "iu" and is_large(it) for it in values):
            working = np.longdouble
    if working is np.longdouble and np.finfo(working).nmant < 63:  # as on Apple's processors
        raise ValueError(f"column {typed[0].column!r} cannot stay exact: {ROUNDED}")

    def visible(array: TypedArray) -> Any:
        return _stored(array, working) if is_recast(array) else _visible(array)

    results, hidden = run(visible), np.False_
    if any(it.hidden is not None for it in typed) and isinstance(results, np.ndarray):
        if is_joining:  # a run with other values in the hidden cells shows where they went
            others = run(lambda it: np.where(hidden_nulls(it), _other(visible(it)), visible(it)))
            hidden = (results != others) & (results == results)
        elif typed[0].dtype.kind in "US" and typed[0].shape == results.shape:
            is_text = any(it in function.__module__ for it in ("char", "string"))
            hidden = hidden_nulls(typed[0]) & is_text
    column = typed[0].column if typed else ""

    def finished(result: Any, model: Any) -> Any:
        if not isinstance(result, np.ndarray | np.generic) or np.ma.isMaskedArray(result):
            return result
        result, kind = np.asarray(result), result.dtype.kind
        if kind in "MO":
            types = {it.arrow_type for it in typed if it.dtype == object and is_joining}
            arrow_type = _zone(typed) if kind == "M" else types.pop() if len(types) == 1 else None
            return _unboxed(joined(result, np.False_, column, arrow_type, hidden))
        if kind != "f" or not isinstance(model, np.ndarray | np.generic):
            return _unboxed(joined(result, np.False_, column, None, hidden))
        nan = np.isnan(result)
        if model.dtype.kind in "iub":
            with np.errstate(invalid="ignore"):
                whole = np.where(nan, 0, result).astype(model.dtype)
            if ((whole == result) | nan).all():
                return _unboxed(joined(whole, nan, column, None, hidden))
        nulls = has_mark(result, NULL)
        if model.shape == result.shape and model.dtype.kind == "f":
            nulls |= nan & ~np.isnan(model)
        floats = result.astype(model.dtype if model.dtype.kind == "f" else np.float64)
        return _unboxed(joined(floats, nulls, column, None, hidden))

    if type(results) in (list, tuple):
        models: Any = model if type(model) is type(results) else [None] * len(results)
        return type(results)(map(finished, results, models))
    return finished(results, model)


def _write(out: Any, result: Any, where: Any, column: str) -> None:
    """Stores a result in the array that was given as `out=`, which is how `+=` works too."""
    result = np.asanyarray(result)
    values, nulls = split(result)
    if values.dtype.kind in "iu" and out.dtype.kind in "iu" and nulls.any():
        raise ValueError(
            f"column {column!r} has nulls, which an array of integers cannot take in place. "
            "Write `a = a + b` for `a += b`."
        )
    if values.dtype.kind in "iu" and nulls.any():
        result = _stored(result, object if out.dtype == object else np.float64)
    np.copyto(np.asarray(out), np.asarray(result), where=_mapped(_filled, where))
    if isinstance(out, TypedArray):
        if values.dtype.kind == "f":
            out.true_dtype = out.dtype
        if out.hidden is not None:
            np.copyto(out.hidden, hidden_nulls(result), where=_mapped(_filled, where))


def _mapped(convert: Callable[[Any], Any], item: Any, wanted: Any = None) -> Any:
    """Applies `convert` to each `TypedArray` (or `wanted`), also inside lists, tuples and dicts."""
    if isinstance(item, wanted or TypedArray):
        return convert(item)
    if type(item) is dict:
        return {name: _mapped(convert, it, wanted) for name, it in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_mapped(convert, it, wanted) for it in item)
    return item


def _filled(array: TypedArray) -> Any:
    """The true values as a plain array, with a number in the place of each null."""
    values, nulls = split(array)
    return np.where(nulls, values.dtype.type(1), values) if values.dtype.kind == "f" else values


def _visible(array: TypedArray) -> Any:
    """The array as plain NumPy should see it."""
    return split(array)[0] if array.true_dtype.kind == "b" else np.asarray(array)


def _stored(array: Any, dtype: Any) -> Any:
    """The true integers in `dtype`, with `INTEGER_NULL` for each null."""
    values, nulls = split(array)
    stored = values.astype(dtype)
    stored[nulls] = float(INTEGER_NULL)
    return stored


def _other(values: Any) -> Any:
    """In each cell, a value of the same dtype that differs from the one there."""
    if values.dtype.kind in "US":
        return np.where(values == values.dtype.type(), "x", "").astype(values.dtype)
    return (values == 0).astype(values.dtype) if values.dtype.kind in "biuf" else values


def _has_nan(values: Any) -> bool:
    return values.dtype.kind == "f" and bool(np.count_nonzero(np.isnan(values)))


def _with_stand_ins(values: Any, nulls: Any) -> Any:
    """Replaces each None by another of the objects, since Python cannot compute with None."""
    if values.dtype != object or nulls.all() or not nulls.any():
        return values
    places = np.where(nulls, np.argmin(nulls), np.arange(nulls.size).reshape(nulls.shape))
    return values.take(places)


def _zone(arrays: list[TypedArray]) -> Any:
    """The type of a time computed from these arrays. None if they mix instants and wall clocks."""
    zones = {getattr(it.arrow_type, "tz", None) for it in arrays if it.dtype.kind == "M"}
    is_known = all(it.arrow_type is not None for it in arrays if it.dtype.kind == "M")
    return pa.timestamp("us", zones.pop()) if len(zones) == 1 and is_known else None


def _is_foreign(operand: Any) -> bool:
    """Whether it has its own idea of a null, as a pandas Series or a masked array does."""
    is_ours = isinstance(operand, np.ndarray) or hasattr(type(operand), "arrow_type")
    return hasattr(operand, "__array_ufunc__") and (np.ma.isMaskedArray(operand) or not is_ours)


def _unboxed(array: Any) -> Any:
    return array if array.ndim else array[()]
