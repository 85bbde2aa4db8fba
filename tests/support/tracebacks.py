"""Finds the tracebacks in what a test has printed."""

import re

# Ray Train gives one of its own actors 5 s to start and answer. On a busy machine it then prints
# the timeout, says that this is safe to ignore, and asks again.
_TRAINS_OWN_TIMEOUT = "scaling_policy/autoscaling_coordinator_client.py"


def tracebacks_in(text):
    """The beginning of each, except for those of a timeout inside Ray Train."""
    return [it[:3000] for it in text.split("Traceback")[1:] if not _is_trains_own_timeout(it)]


def _is_trains_own_timeout(traceback):
    first_file = re.search(r'File "(.*?)"', traceback)
    is_trains = first_file and first_file[1].endswith(_TRAINS_OWN_TIMEOUT)
    return is_trains and "GetTimeoutError" in traceback
