"""Has the Ray in this process read its variables again, which it otherwise does only once."""

from __future__ import annotations

import sys

from ...node.ray_compat.features import require
from ...node.ray_compat.http_servers import TOKENS_SINCE
from ...node.ray_compat.interfaces import Name
from .state import is_connected, is_imported

_TOKENS = Name("ray._raylet:AuthenticationTokenLoader.reset_cache", since=TOKENS_SINCE)
INTERFACES = (Name("ray._raylet:Config.initialize"), _TOKENS)


def reread_settings() -> None:
    """Such as whether to use TLS, and the token. A connection to another cluster keeps its own."""
    if not is_imported() or is_connected():
        return
    require(INTERFACES)
    raylet = sys.modules["ray._raylet"]
    raylet.Config.initialize("")
    if not _TOKENS.fault():
        raylet.AuthenticationTokenLoader.instance().reset_cache()
