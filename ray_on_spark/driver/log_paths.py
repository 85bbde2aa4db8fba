"""Finds out before the start whether the paths that the user gave for logs can be written."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from ..config.model import ClusterConfig
from ..errors import ConfigError
from ..reporting.events import append


def check_log_paths(config: ClusterConfig) -> None:
    def probe_folder(path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()

    def probe_file(path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        append(path, "")

    probes: dict[str, Callable[[Path], None]] = {
        "collect_log_to_path": probe_folder,
        "stable_dir": probe_folder,
        "event_log": probe_file,
    }
    for setting, probe in probes.items():
        if path := getattr(config, setting):
            try:
                probe(Path(path))
            except OSError as error:
                raise ConfigError(
                    f"{setting}: cannot write to {path} ({error.strerror}). Choose another path."
                ) from None
