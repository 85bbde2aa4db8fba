"""Serve keeps a model loaded, and Spark's tasks call it over HTTP.

spark-submit --master 'local[2]' examples/serve_from_spark.py
"""

import secrets

import pandas
import ray
import requests
from pyspark.sql import SparkSession, functions
from ray import serve
from starlette.responses import Response

from ray_on_spark import start_cluster


@serve.deployment
class Sentiment:
    def __init__(self, secret):
        self.wanted = f"Bearer {secret}".encode()

    async def __call__(self, request):
        # Serve accepts anyone who can reach its port, so the deployment checks the secret itself.
        given = request.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, self.wanted):
            return Response(status_code=401)
        return ["good" in text for text in await request.json()]


spark = SparkSession.builder.appName("serve").getOrCreate()
reviews = spark.range(1000).selectExpr("if(id % 4 = 0, 'good value', 'it broke') as text")

with start_cluster(spark, min_workers=0):
    ray.init()
    host = ray.util.get_node_ip_address()
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": 8000})
    secret = secrets.token_urlsafe()
    serve.run(Sentiment.bind(secret))
    headers = {"Authorization": f"Bearer {secret}"}

    @functions.pandas_udf("boolean")
    def is_happy(texts):
        reply = requests.post(
            f"http://{host}:8000/", json=texts.tolist(), headers=headers, timeout=60
        )
        reply.raise_for_status()
        return pandas.Series(reply.json())

    print(f"{reviews.where(is_happy('text')).count()} happy reviews")
    anonymous = requests.post(f"http://{host}:8000/", json=["good"], timeout=60)
    print(f"Without the secret: {anonymous.status_code}")
