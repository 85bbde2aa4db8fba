"""Spark's settings, read as Spark reads them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..config.units import GIB, parse_size

# Spark refuses resource profiles under any other cluster manager.
WITH_PROFILES = ("standalone", "yarn", "kubernetes")
WITH_CONTAINERS = ("yarn", "kubernetes", "custom")


def manager_of(conf: Mapping[str, str]) -> str:
    """The cluster manager's name. One from outside Spark, as on EMR Serverless, is `custom`."""
    master = conf.get("spark.master", "")
    if re.fullmatch(r"local(\[.*\])?", master):
        return "local"
    if master.startswith("k8s:"):
        return "kubernetes"
    if not master or master.startswith(("spark://", "local-cluster")):
        return "standalone"
    return "yarn" if master.startswith("yarn") else "custom"


def size_in(conf: Mapping[str, str], key: str, default: int) -> int:
    return parse_size(conf[key], bare_unit="m") if key in conf else default


def is_on(conf: Mapping[str, str], key: str) -> bool:
    return conf.get(key, "").strip().lower() == "true"


def off_heap(conf: Mapping[str, str]) -> int:
    enabled = is_on(conf, "spark.memory.offHeap.enabled")
    return parse_size(conf.get("spark.memory.offHeap.size", 0)) if enabled else 0


def jvm_memory(conf: Mapping[str, str], role: str) -> int:
    """The JVM's heap, plus the off-heap memory that only an executor uses."""
    return size_in(conf, f"spark.{role}.memory", GIB) + off_heap(conf) * (role == "executor")
