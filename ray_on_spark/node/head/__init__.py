"""What runs only on the head, where it calls the GCS and the raylets for the driver."""
