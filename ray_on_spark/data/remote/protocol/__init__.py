"""How Spark's tasks, Ray's tasks and the driver talk to each other during a transfer.

`messages` defines what they say. A `channel` carries it, and a `listener` accepts channels.
`credentials` are what a task needs to call the driver.
"""
