"""Every use of Ray's private interfaces on a node, so that an upgrade breaks in one known place.

Each module declares the interfaces that it uses (see `interfaces.py`), in one of two ways:

- Those that are passed to `require` are needed. If one is missing, the node fails to start with
  `UnsupportedRay`.
- Those that are given to an `OptionalFeature` are optional. If one is missing, the cluster works
  without that feature, and the user gets one warning.

`catalog.py` lists both kinds for the head to check. Each workaround says in which releases of Ray
it is needed. "As of Ray 2.61" means that the newest tested release still needs it.

No module here imports Ray when it is imported itself.
"""
