"""Reads settings from YAML, within limits that keep a bad file quick to refuse."""

from __future__ import annotations

from typing import Any

import yaml

from ..errors import ConfigError

OPTIONS = ("head_node_options", "worker_node_options")

_MAX_DEPTH = 5
_MAX_BRACKETS = 20  # merge keys nest in the text, and not in the settings
_MAX_VALUES = 50_000
_MAX_CHARACTERS = 4 << 20
_LONGEST_NUMBER = 100
# PyYAML's Python parser explains mistakes best, but is slow, so a larger text gets the C parser.
_LARGE = 8 << 10
_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"

Place = tuple[str, ...]


def parse(text: bytes, place: Place) -> Any:
    """Reads a file or a variable. `place` is the path of keys under which the text belongs."""
    kind = yaml.SafeLoader if len(text) <= _LARGE else yaml.CSafeLoader
    try:
        _check_size(text, kind)
        loader: Any = kind(text)
        node = loader.get_single_node()
        return node and _plain(loader, node, place)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"not UTF-8 text at byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        fix = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            fix += " It has no-break spaces, as pasted text often does: retype them as spaces."
        raise ConfigError(f"{line}not valid YAML: {problem}.{fix}") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:  # such as an escape that is no character
        raise ConfigError(f"not valid YAML: {error}.") from None


def _check_size(text: bytes, kind: Any) -> None:
    """Measures the text with its aliases written out, before anything is built from it."""
    values = characters = 0
    opened: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}
    is_loop = False
    events: Any = yaml.parse(text, kind)
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1, len(event.value)
            values, characters = values + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            anchors[anchor] = values - values_before, characters - characters_before
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_characters = anchors.get(event.anchor, (0, 0))
            values, characters = values + more_values, characters + more_characters
            is_loop = any(event.anchor == anchor for anchor, _, _ in opened)
        if is_loop or len(opened) > _MAX_BRACKETS:
            raise _too_deep(f"line {event.start_mark.line + 1}")
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise ConfigError(
                f"line {event.start_mark.line + 1}: too large. With its aliases written out, it "
                f"may have {_MAX_VALUES:,} keys and values and {_MAX_CHARACTERS >> 20} MiB of text."
            )


def _too_deep(where: str) -> ConfigError:
    return ConfigError(f"{where}: nested too deeply. Settings have {_MAX_DEPTH} levels at most.")


def _plain(loader: yaml.SafeLoader, node: yaml.Node, place: Place) -> Any:
    """Converts a node to lists, dicts and text, which the model then checks.

    Values stay text, because YAML's own types would turn 1.10 into 1.1 and 010 into 8.
    """
    if len(place) > _MAX_DEPTH:
        raise _too_deep(".".join(place))
    if isinstance(node, yaml.SequenceNode):
        return [_plain(loader, item, (*place, str(n))) for n, item in enumerate(node.value)]
    if isinstance(node, yaml.ScalarNode):
        if node.tag == _NULL:
            return None
        return _option(loader, node, place) if place and place[0] in OPTIONS else node.value
    _check_keys(node, place)
    loader.flatten_mapping(node)  # type: ignore[arg-type]
    pairs = dict(zip((str(key.value) for key, _ in node.value), node.value, strict=True))
    node.value = list(pairs.values())  # an alias revisits this node, and must find no duplicate
    items = {key: _plain(loader, value, (*place, key)) for key, (_, value) in pairs.items()}
    if place == ("groups",):
        return {key: value or {} for key, value in items.items()}
    if not place or (len(place) == 2 and place[0] == "groups"):
        return {key: value for key, value in items.items() if value not in (None, "")}
    return items


def _option(loader: yaml.SafeLoader, node: yaml.ScalarNode, place: Place) -> Any:
    """Lets YAML choose the type, since no model knows the types of `ray start` options."""
    try:
        if node.tag != _TEXT and len(node.value) > _LONGEST_NUMBER:
            raise ValueError(f"it has over {_LONGEST_NUMBER} characters")
        value = loader.construct_object(node)
    except (ValueError, LookupError, AttributeError) as error:
        raise ConfigError(
            f"line {node.start_mark.line + 1}: {'.'.join(place)} looks like a YAML "
            f"{node.tag.rpartition(':')[2]}, but is not a valid one ({error}). Put it in quotes."
        ) from None
    return value if isinstance(value, int | float) else node.value


def _check_keys(node: yaml.Node, place: Place) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(
                f"line {line}: a key must be a name. Put a value that begins with {{{{ in quotes."
            )
        if key.value in lines:
            raise ConfigError(
                f"{'.'.join((*place, key.value))} is set twice, on lines {lines[key.value]} and "
                f"{line}. Remove one."
            )
        lines[key.value] = line
