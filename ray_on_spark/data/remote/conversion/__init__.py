"""Converts between Arrow and the values that a user's function sees, with no value changed."""
