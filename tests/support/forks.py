"""Makes a real Spark refuse some calls into its JVM, as a fork would."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

from py4j.java_gateway import JavaMember, JavaPackage, JVMView
from py4j.protocol import Py4JError

from ray_on_spark_server.spark import jvm

OUR_FOLDER = Path(jvm.__file__).parent


def missing(member, call):
    call(member, *range(9))  # no method takes these, so the JVM itself says that there is none


def barred(member, call):
    raise Py4JError(
        f"An error occurred while calling {member.target_id}.{member.name}. Trace:\n"
        f"py4j.security.Py4JSecurityException: Method public {member.name}() is not whitelisted\n"
        "\tat py4j.Gateway.invoke(Gateway.java:305)\n"
    )


def throwing(member, call):
    from pyspark import SparkContext

    SparkContext._jvm.java.util.ArrayList().iterator().remove()  # an IllegalStateException


@contextlib.contextmanager
def refusing(names, how=missing, to_pyspark_too=False):
    """Methods and classes, by name. A fork's own PySpark fits it, so that may still use them."""
    call = JavaMember.__call__

    def is_refused(name):
        frame = sys._getframe(2)
        while frame.f_code.co_filename == __file__:
            frame = frame.f_back
        is_ours = frame.f_code.co_filename.startswith(str(OUR_FOLDER))
        return name in names and (is_ours or to_pyspark_too)

    def refused_call(member, *arguments):
        return how(member, call) if is_refused(member.name) else call(member, *arguments)

    def without_classes(kind):
        find = kind.__getattr__

        def refused_find(owner, name):
            if name[0].isupper() and is_refused(name):
                return JavaPackage(name, owner._gateway_client)
            return find(owner, name)

        return mock.patch.object(kind, "__getattr__", refused_find)

    with (
        mock.patch.object(JavaMember, "__call__", refused_call),
        without_classes(JavaPackage),
        without_classes(JVMView),
    ):
        yield


def members_of(*entries):
    return {name for it in entries for name in it.members.split()}
