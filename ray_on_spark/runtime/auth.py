"""Ray's token: the user's if they have one, or else a new one where Ray looks for it."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import tempfile
from pathlib import Path

from ..errors import ConfigError

_TOKENS_SINCE = (2, 52)
_ON_BY_DEFAULT_SINCE = (2, 61)


def ray_token(ray_release: tuple[int, ...]) -> tuple[str | None, dict[str, str]]:
    """The token, or None with authentication off, and the variables that this process needs."""
    default = "token" if ray_release >= _ON_BY_DEFAULT_SINCE else "disabled"
    mode = os.environ.get("RAY_AUTH_MODE", "").strip().lower() or default
    if mode not in ("token", "disabled"):
        raise ConfigError(f"RAY_AUTH_MODE is {mode!r}. Set it to 'token' or 'disabled'.")
    if mode == "disabled" or ray_release < _TOKENS_SINCE:
        return None, {}
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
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
        return _token_of_this_process(), {"RAY_AUTH_TOKEN": _token_of_this_process()}


def for_spark_tasks(token: str | None, ray_release: tuple[int, ...]) -> dict[str, str]:
    """The variables with which a Spark task's `ray.init` is let in, whatever its HOME."""
    if token is None:
        return {"RAY_AUTH_MODE": "disabled"} if ray_release >= _ON_BY_DEFAULT_SINCE else {}
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def _token_at_home() -> str:
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # Linked into place whole, so that two clusters starting at once agree on one token.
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
