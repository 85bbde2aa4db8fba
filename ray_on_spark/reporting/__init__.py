"""Turns a picture of the cluster into its status and its events. It changes nothing."""
