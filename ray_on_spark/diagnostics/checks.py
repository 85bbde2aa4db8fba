"""Compares what is installed on the driver and on the executors."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from ..node.host import ray_problem
from . import on_hosts
from .report import Finding
from .spark_side import SparkSide

_HOSTS_SHOWN = 3


class Versions:
    def __init__(self) -> None:
        self.driver: dict[str, Any] = json.loads(on_hosts.versions())
        self.executors: list[dict[str, Any]] = []

    def check(self, spark: SparkSide) -> Finding:
        try:
            self.executors = spark.ask_executors(on_hosts.versions)
        except Exception as error:
            # Spark itself runs no task on another minor release of Python.
            _, mismatch, rest = str(error).partition("Python in worker has different version")
            if not mismatch:
                raise
            return Finding(
                "failed",
                f"Driver: {_listed(self.driver)}\n{mismatch}{rest.splitlines()[0]}",
                "Point PYSPARK_PYTHON at the same Python as the driver's.",
            )
        return self.compare()

    def compare(self) -> Finding:
        hosts = defaultdict(list)
        for it in self.executors:
            hosts[_listed(it)].append(it["host"])
        lines = [f"Driver: {_listed(self.driver)}"]
        for listed, names in hosts.items():
            shown = ", ".join(names[:_HOSTS_SHOWN]) + ", ..." * (len(names) > _HOSTS_SHOWN)
            is_same = listed == _listed(self.driver)
            lines.append(f"Executors on {shown}: {'the same' if is_same else listed}")
        detail, wanted = "\n".join(lines), self.driver["versions"]
        for it in self.executors:
            if problem := ray_problem(wanted["Ray"], it["versions"]["Ray"], it["python"]):
                return Finding("failed", detail, problem)
        differing = [
            f"{name} {version}"
            for name, version in wanted.items()
            if version and any(it["versions"][name] != version for it in self.executors)
        ]
        if differing:
            fix = f"Give the executors {', '.join(differing)}: objects are pickled between the two."
            return Finding("warning", detail, fix)
        return Finding("ok", detail)

    def lacking_for_data(self) -> str | None:
        """What a transfer needs and does not have, in words."""
        for where, hosts in (("the driver", [self.driver]), ("an executor", self.executors)):
            for name in ("PyArrow", "pandas"):
                if any(not it["versions"][name] for it in hosts):
                    return f"{name} is not installed on {where}."
        return None


def _listed(host: dict[str, Any]) -> str:
    versions = host["versions"].items()
    return ", ".join(f"{name} {it}" if it else f"no {name}" for name, it in versions)
