"""What the job server needs from its cluster to serve the status page and other processes."""

from __future__ import annotations

from typing import Any, Protocol

from ..wire import Adapt, AskCertificate, Certificate


class Control(Protocol):
    """Answers are plain JSON values. A call that cannot be granted raises `Refused`.

    The same threads serve the check-ins, so at most one call waits on Ray, and briefly.
    """

    def snapshot(self) -> dict[str, Any]:
        """For the page: `status`, `events`, `samples` and `dashboard_link`."""

    def status(self) -> dict[str, Any]: ...

    def usage(self) -> dict[str, Any]: ...

    def events(self) -> list[dict[str, Any]]: ...

    def logs(self) -> dict[str, str]: ...

    def adapt(self, call: Adapt) -> None: ...

    def certificate(self, call: AskCertificate) -> Certificate: ...

    def close(self) -> None:
        """Returns before the cluster has closed, since that stops this server."""
