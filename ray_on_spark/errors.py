"""The errors that callers catch."""

from .terminal import printable


class RayOnSparkError(Exception):
    """Base of every error that this package raises."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file, a name or a log


class ConfigError(RayOnSparkError, ValueError):
    """A setting is wrong, or cannot work on this Spark application."""


class StartupError(RayOnSparkError, RuntimeError):
    """The cluster did not start. Whatever had started is gone again."""


class WorkerTimeoutError(RayOnSparkError, TimeoutError):
    """Fewer workers than wanted were running when the time ran out."""


class ClusterClosedError(RayOnSparkError, RuntimeError):
    """The cluster was closed, or has failed."""


class TransferError(RayOnSparkError, RuntimeError):
    """Data could not be handed between Spark and Ray."""


class ColumnError(TransferError, TypeError):
    """A column cannot be represented on the other side. No data has moved."""
