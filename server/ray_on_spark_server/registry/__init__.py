"""The one record of worker nodes. It calls neither Spark nor Ray."""
