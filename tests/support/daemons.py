"""What the tests' Spark servers share: where Spark is, quick JVM flags, waiting for a start."""

import subprocess
import sys
from pathlib import Path

import pyspark

from tests.support.waiting import wait_until

SPARK_HOME = Path(pyspark.__file__).parent
WORK_FOLDER = SPARK_HOME / "work"  # where the executors of local-cluster run
# These JVMs are short-lived: start-up time matters and peak speed does not.
QUICK_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
# For a JVM whose class path is PySpark's jars. It ignores an archive that does not match them.
CLASS_ARCHIVE = Path(sys.prefix, "spark-classes.jsa")
QUICK_SPARK_JVM = f"{QUICK_JVM} -XX:MetaspaceSize=256m"
if CLASS_ARCHIVE.exists():
    QUICK_SPARK_JVM += f" -XX:SharedArchiveFile={CLASS_ARCHIVE} -Xlog:cds*=off"


def start_logged(command, log, env):
    with open(log, "ab") as output:
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
        )


def wait_for_log(process, log, text):
    """Wait until the server logs the text. If it ends first, fail at once with its log."""

    def tail():
        return log.read_text(errors="replace")[-4000:]

    def logged():
        assert process.poll() is None, f"The server exited {process.returncode}:\n{tail()}"
        return text in log.read_text(errors="replace")

    wait_until(logged, lambda: f"{text!r} in {log}:\n{tail()}")
