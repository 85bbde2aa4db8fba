"""The steps of a Dataset, and what a GroupedData was made from."""

from __future__ import annotations

from typing import Any

from ..interfaces import Attribute, Name

_PLANS = "ray.data._internal.logical.interfaces"
_MAP_BATCHES = "ray.data._internal.logical.operators.map_operator:MapBatches"
_BUNDLE = "ray.data._internal.execution.interfaces:RefBundle"
INTERFACES = (
    Attribute("ray.data:Dataset", ("_logical_plan",)),
    Attribute(f"{_PLANS}:LogicalPlan", ("dag",)),
    Attribute(f"{_PLANS}:LogicalOperator", ("input_dependencies",)),
    Attribute(_MAP_BATCHES, ("fn", "_fn")),
    Attribute(_MAP_BATCHES, ("batch_format", "_batch_format")),
    Attribute("ray.data.grouped_data:GroupedData", ("_dataset",)),
    Attribute("ray.data.grouped_data:GroupedData", ("_key",)),
    # Ray offers these to developers without a promise, so their callers use them directly.
    Name("ray.data.dataset:MaterializedDataset"),
    Name("ray.data:Dataset.iter_internal_ref_bundles", call=(1,)),
    Name("ray.data:Dataset.map_batches", parameters=("zero_copy_batch",)),
    Name("ray.data.block:BlockAccessor.for_block", call=(1,)),
    Name("ray.experimental:get_object_locations", call=(1,)),
    Attribute(_BUNDLE, ("block_refs",)),
    Attribute(_BUNDLE, ("metadata",)),
)


def last_step(dataset: Any) -> Any:
    return dataset._logical_plan.dag


def steps_before(step: Any) -> list[Any]:
    return list(step.input_dependencies)


def converts_blocks(step: Any) -> bool:
    """Whether it shows them to a user's function as anything but Arrow."""
    return bool(_field(step, "fn")) and _field(step, "batch_format") != "pyarrow"


def group_keys(grouped: Any) -> list[str]:
    return [grouped._key] if isinstance(grouped._key, str) else list(grouped._key or [])


def dataset_of(grouped: Any) -> Any:
    return grouped._dataset


def regrouped(grouped: Any, dataset: Any) -> Any:
    """The same grouping of another Dataset, in Ray's own class."""
    from ray.data.grouped_data import GroupedData

    plain = object.__new__(GroupedData)
    vars(plain).update(vars(grouped), _dataset=dataset)
    return plain


def _field(step: Any, name: str) -> Any:
    return getattr(step, name, None) or getattr(step, f"_{name}", None)  # as older releases have it
