"""Advice in the terms of `setup_ray_cluster`, which has other names for settings and lacks some."""

from __future__ import annotations

import re

from .config.model import ClusterConfig
from .config.sources import variable_for

ARGUMENTS = {
    "max_workers": "max_worker_nodes",
    "min_workers": "min_worker_nodes",
    "cpus": "num_cpus_worker_node",
    "gpus": "num_gpus_worker_node",
    "memory": "memory_worker_node",
    "object_store_memory": "object_store_memory_worker_node",
    "head_cpus": "num_cpus_head_node",
    "head_gpus": "num_gpus_head_node",
    "head_memory": "memory_head_node",
    "head_object_store_memory": "object_store_memory_head_node",
    "temp_root": "ray_temp_root_dir",
    "collect_log_to_path": "collect_log_to_path",
    "upscaling_speed": "autoscale_upscaling_speed",
    "idle_timeout": "autoscale_idle_timeout_minutes",
    "head_node_options": "head_node_options",
    "worker_node_options": "worker_node_options",
}
# No advice names these, and users' labels and errors often do.
_ANY = "|".join(ClusterConfig.model_fields.keys() - {"env", "name", "groups", "progress"})
_NEVER_A_PLAIN_WORD = "min_workers|max_workers|startup_timeout|lend_to_spark|reserve_for_spark"
_SETTING = re.compile(
    rf"(?<![\w.'/-])(?:(?:{_ANY})(?==)|(?:{_NEVER_A_PLAIN_WORD})\b)|^(?:{'|'.join(ARGUMENTS)})(?=:)",
    re.MULTILINE,
)
_START_OF_LOGS = "\n--- "


def argument_for(setting: str, is_global: bool) -> str:
    """The argument that gives a setting, or else its environment variable."""
    has_none = setting not in ARGUMENTS or (is_global and setting == "temp_root")
    return variable_for(setting) if has_none else ARGUMENTS[setting]


def reword(message: str, is_global: bool) -> str:
    advice, mark, logs = message.partition(_START_OF_LOGS)
    advice = _SETTING.sub(lambda match: argument_for(match[0], is_global), advice)
    advice = re.sub(
        r"\b([Pp])ass (?=RAY_ON_SPARK_)", lambda it: "Set " if it[1] == "P" else "set ", advice
    )
    advice = re.sub(r"(?<![\w.])cluster(?=\.\w+\()", "active_cluster()", advice)
    advice = re.sub(r"WorkerGroup\((.*)\)", r"workers with \1", advice)
    return advice + mark + logs
