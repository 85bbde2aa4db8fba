"""What is amiss in a cluster that still runs."""

from __future__ import annotations

from typing import Any

from ..control.state import SECONDS_A_READING_HOLDS, Picture, Reading


def problems_of_nodes(picture: Picture) -> list[str]:
    found = []
    if head := picture.head.node:
        parts = picture.ray.broken_parts.items()
        broken = (f"Its {part} does not work. {why}" for part, why in parts)
        found = [f"{head.node_id}: {it}" for it in (*head.problems, *broken)]
    return found + [f"{node.node_id}: {it}" for node in picture.nodes() for it in node.problems]


def problems_of_readings(picture: Picture) -> dict[str, str]:
    """By engine."""
    readings: dict[str, Reading[Any]] = {"Ray": picture.ray.load, "Spark": picture.spark.load}
    losses = {
        "Ray": "its usage and demand are unknown, and no worker counts as idle",
        "Spark": "its slots are unknown, and no more are handed to it",
    }
    return {
        engine: f"{engine}'s load cannot be read, so {losses[engine]}. {it.error or 'No answer.'}"
        for engine, it in readings.items()
        if picture.seconds_since(it.at) > SECONDS_A_READING_HOLDS
    }
