"""Where settings come from: arguments, then the environment, then a YAML file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .model import ClusterConfig
from .yaml_file import OPTIONS, parse

_PREFIX = "RAY_ON_SPARK_"
_MAX_FILE_BYTES = 1 << 20
_MAPPINGS = (*OPTIONS, "groups", "env", "resources", "labels", "head_resources", "head_labels")


def load_config(
    arguments: Mapping[str, Any],
    file: str | os.PathLike[str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> ClusterConfig:
    """Merges the sources. Each is first checked alone, so that an error can name its source."""
    sources: dict[str, dict[str, Any]] = {}
    if file := file or os.environ.get(_PREFIX + "CONFIG"):
        with _naming_source(os.fspath(file)):
            sources[os.fspath(file)] = _read_file(Path(os.path.expanduser(file)))
    for name in ClusterConfig.model_fields:
        variable = variable_for(name)
        if text := os.environ.get(variable, "").strip():
            with _naming_source(variable):
                value = parse(os.fsencode(text), (name,)) if name in _MAPPINGS else text
                sources[variable] = {name: value}
    merged = dict(defaults or {})
    for source, settings in sources.items():
        with _naming_source(source):
            ClusterConfig(**settings)
        merged |= settings
    known = ClusterConfig.model_fields
    given = {name: it for name, it in arguments.items() if it is not None or name not in known}
    ClusterConfig(**given)
    with _naming_source(" with ".join([*sources, *(["the arguments"] if given else [])])):
        return ClusterConfig(**merged | given)


def variable_for(setting: str) -> str:
    return _PREFIX + setting.upper()


@contextlib.contextmanager
def _naming_source(source: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}). Check the path.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError("a config file may have 1 MiB at most.")
    settings = parse(data, ()) or {}
    if not isinstance(settings, dict):
        raise ConfigError("write one 'setting: value' on each line, with a space after the colon.")
    return settings
