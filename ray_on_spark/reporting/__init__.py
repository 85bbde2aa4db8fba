"""Turns the cluster state into its status, usage and events. It changes nothing."""
