"""Turns a cluster's state into its status and its events. It changes nothing."""
