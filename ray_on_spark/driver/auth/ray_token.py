"""Ray's token: the user's if they have one, or else a new one where Ray looks for it."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import tempfile
from pathlib import Path

from ...errors import ConfigError

MODE, TOKEN = "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"


def is_wanted(setting: bool | None) -> bool:
    """`setting` is the user's `authenticate`. Without it, Ray's own variable decides."""
    mode = os.environ.get(MODE, "").strip().lower() or "token"
    if mode not in ("token", "disabled"):
        raise ConfigError(f"{MODE} is {mode!r}. Set it to 'token' or 'disabled'.")
    return mode == "token" if setting is None else setting


def find_or_make() -> tuple[str, dict[str, str]]:
    """The token, and the variables that this process needs for Ray to find it."""
    if token := os.environ.get(TOKEN, "").strip():
        return token, {}
    if named := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        try:
            return _read(Path(named)), {}
        except OSError as error:
            raise ConfigError(
                f"RAY_AUTH_TOKEN_PATH names no readable token: {error}. Correct it, or unset it."
            ) from None
    try:
        return _token_at_home(), {}
    except (OSError, RuntimeError):  # no home, or a read-only one, as in many containers
        return _token_of_this_process(), {TOKEN: _token_of_this_process()}


def source() -> str:
    """Where the user finds the token."""
    if os.environ.get(TOKEN):
        return f"this process's {TOKEN}"
    return os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"


def _token_at_home() -> str:
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # The finished file is linked into place, so that two starts at once agree on one token.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(_token_of_this_process())
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    return _read(path)


def _read(path: Path) -> str:
    if token := path.read_text(encoding="utf-8").strip():
        return token
    raise ConfigError(f"Ray's token file {path} is empty. Put a token in it, or delete it.")


@functools.cache
def _token_of_this_process() -> str:
    # One for all clusters, because Ray reads its token once per process.
    return secrets.token_hex(32)
