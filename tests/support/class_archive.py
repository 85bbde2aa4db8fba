"""Archives the classes that Spark loads, which saves each of the tests' JVMs a third of its start.

`make test` runs it once for each environment: python -m tests.support.class_archive
"""

import os
import tempfile

from pyspark import SparkContext
from pyspark.sql import functions

from tests.support.daemons import CLASS_ARCHIVE, QUICK_JVM
from tests.support.sparks import spark_session


def use_what_the_tests_use(spark):
    spark.sparkContext.parallelize(range(2), 2).map(str).collect()
    frame = spark.range(100).selectExpr("id", "string(id) text", "array(id) list", "struct(id) row")
    frame.mapInArrow(lambda batches: batches, frame.schema).orderBy("id").collect()
    frame.join(frame.groupBy("id").agg(functions.count("*")), "id").collect()
    with tempfile.TemporaryDirectory() as folder:
        frame.write.mode("overwrite").parquet(folder)
        spark.read.parquet(folder).collect()


def main():
    CLASS_ARCHIVE.unlink(missing_ok=True)
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    archiving = f"-XX:ArchiveClassesAtExit={CLASS_ARCHIVE} -Xlog:disable"
    os.environ["SPARK_SUBMIT_OPTS"] = f"{QUICK_JVM} {archiving}"
    with spark_session("local[2]") as spark:
        use_what_the_tests_use(spark)
    # The JVM exits when its input closes, and writes the archive as it does.
    jvm = SparkContext._gateway.proc
    jvm.stdin.close()
    jvm.wait()


if __name__ == "__main__":
    main()
