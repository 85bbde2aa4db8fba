"""This process's own connection to Ray, and how it is ended without ending the process.

Left to itself, Ray answers a call that is under way at `ray.shutdown()` with `SystemExit(0)`, an
exit or no answer at all, and the next call with a new local Ray.
"""

from .autoscaler_version import forget_autoscaler_version
from .explanations import explain_node_death, explain_raylet_death, stop_explaining
from .heads_raylet import attached_to_head
from .log_filters import hushed, without_false_hang_warning, without_infeasible_notice
from .losses import warn_of_losses
from .pools import pools_sized_by
from .refusals import interrupt_calls, refuse_to_replace, stop_refusing
from .settings import reread_settings
from .shutdown import disconnect, safe_shutdown
from .spark_calls import spark_calls_answered
from .state import is_connected, is_driver_of, is_imported
from .storage import storage_checked_by

__all__ = [
    "attached_to_head",
    "disconnect",
    "explain_node_death",
    "explain_raylet_death",
    "forget_autoscaler_version",
    "hushed",
    "interrupt_calls",
    "is_connected",
    "is_driver_of",
    "is_imported",
    "pools_sized_by",
    "refuse_to_replace",
    "reread_settings",
    "safe_shutdown",
    "spark_calls_answered",
    "stop_explaining",
    "stop_refusing",
    "storage_checked_by",
    "warn_of_losses",
    "without_false_hang_warning",
    "without_infeasible_notice",
]
