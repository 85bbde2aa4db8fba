"""How Spark's tasks, Ray's tasks and the driver talk to each other during a transfer."""
