"""The head proxy, which calls the GCS and the raylets on the driver's behalf."""
