"""The part of a cluster that lives in the user's process: its start, its head and its close.

Begin with `startup.start`. It settles a `ClusterSpec`, has `assembly` start the parts on the
clean-up stack of a `Lifetime`, and returns them as a `Runtime`, which `active` then holds.
"""
