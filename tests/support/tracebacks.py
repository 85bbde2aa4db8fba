"""Finds the tracebacks in what a test has printed."""

import re

# Ray Train gives one of its own actors 5 s to start and answer. On a busy machine it then prints
# the timeout, says that this is safe to ignore, and asks again.
_TRAINS_OWN_TIMEOUT = "scaling_policy/autoscaling_coordinator_client.py"


def tracebacks_in(text):
    """The beginning of each, except for those of a timeout inside Ray Train."""
    found = [it[:3000] for it in text.split("Traceback")[1:]]
    first_files = (re.search(r'File "(.*?)"|$', it)[1] or "" for it in found)
    return [
        it
        for it, file in zip(found, first_files, strict=True)
        if not file.endswith(_TRAINS_OWN_TIMEOUT)
    ]
