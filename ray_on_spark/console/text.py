"""Keeps users' text from acting on a terminal."""

import re

# Control characters, and those that reverse the direction of text.
_ACTIVE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """Escapes every control character, including line breaks. For names."""
    return _ACTIVE.sub(lambda match: repr(match[0])[1:-1], text)


def printable(text: str) -> str:
    """Escapes control characters, but keeps line breaks and tabs. For messages and logs."""
    return _ACTIVE.sub(lambda match: match[0] if match[0] in "\n\t" else one_line(match[0]), text)
