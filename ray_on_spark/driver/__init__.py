"""The driver's side of a cluster: its start-up, its lifetime, its head and its credentials."""
