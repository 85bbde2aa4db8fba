"""Takes secrets out of the report, which quotes errors and logs that others wrote."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

HIDDEN = "<hidden>"
# A shorter value, such as "1", cannot be told from the report's own words.
_SHORTEST = 4
_SECRET_NAME = re.compile(r"(?i)token|secret|passw|credential|(?<![a-z])(access|api)?key(?![a-z])")
# For secrets whose values are not known, such as those of a cluster that did not start.
_PATTERNS = (
    re.compile(r"(?s)-----BEGIN [A-Z ]+-----.*?(-----END [A-Z ]+-----|\Z)"),
    re.compile(r"(?<=Bearer )[^\s'\"<]+"),
    re.compile(r"(?i)(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^\s'\"&;,<]+"),
    re.compile(r"(?<=://)[^\s/@:]+:[^\s/@]+(?=@)"),
    # The two forms of our own secrets. A long name of a host or a setting has neither.
    re.compile(r"[0-9a-f]{32,}"),
    re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{43,}"),
)


class Redactor:
    """Replaces secrets in a text: the values that were added, and whatever looks like a secret."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            for part in {value, *map(str.strip, value.splitlines())}:
                if len(part) >= _SHORTEST and part.lower() not in ("true", "false"):
                    self._values |= {part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part)}

    def add_by_name(self, settings: Mapping[str, str]) -> None:
        """The values of those variables or Spark settings whose names suggest a secret."""
        self.add(value for name, value in settings.items() if _SECRET_NAME.search(name))

    def add_this_process(self) -> None:
        """Its variables, and Ray's token wherever Ray would look for it."""
        self.add_by_name(os.environ)
        for path in filter(None, (os.environ.get("RAY_AUTH_TOKEN_PATH"), "~/.ray/auth_token")):
            self.add_file(Path(os.path.expanduser(path)))

    def add_file(self, path: Path) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.add([path.read_text(encoding="utf-8")])

    def __call__(self, text: str) -> str:
        if self._values:
            longest_first = sorted(self._values, key=len, reverse=True)
            text = re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text)
        for pattern in _PATTERNS:
            text = pattern.sub(HIDDEN, text)
        return text
