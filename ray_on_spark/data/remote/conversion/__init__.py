"""Converts between Arrow and the values that a user's function sees, with no value changed.

Whatever cannot be converted exactly is an error that names the column. `docs/data-types.md` states
the guarantees. The modules, each building on those before it:

- `arrow_types` defines the wire types: the one Arrow type in which each Spark type travels between
  the engines. `arrow_values` rewrites ("conforms") any Arrow data into them.
- `column_facts` answers questions about a column's type and values.
- `exact_casts` and `fitting` "fit" Arrow data to a schema that the user declared.
- `open_types` handles columns whose type one batch alone does not determine.
- `typed_array` lets NumPy arrays hold nulls and remember their types.
- `shown_values` converts Arrow to what the function is given, and `returned_values` converts its
  results back.
- `batch_formats` joins the two around one call of the function. Start reading there.
"""
