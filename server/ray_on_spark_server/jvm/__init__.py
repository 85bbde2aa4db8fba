"""Every reach into Spark's JVM, so that an upgrade breaks in one known place."""

from .application import Jvm, SubmittedJob
from .bell import StageBell
from .console import Console
from .gateway import java_class, same_jvm_thread
from .plans import PlanWatch, order_after_shuffle

__all__ = [
    "Console",
    "Jvm",
    "PlanWatch",
    "StageBell",
    "SubmittedJob",
    "java_class",
    "order_after_shuffle",
    "same_jvm_thread",
]
