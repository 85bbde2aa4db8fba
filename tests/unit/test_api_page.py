"""docs/api.md names all that is public, and nothing else. It is read by its tables' first cells."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import ray_on_spark
from ray_on_spark import pytest_plugin

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))
PUBLIC = {name: getattr(ray_on_spark, name) for name in ray_on_spark.__all__}
CLASSES = [name for name, it in PUBLIC.items() if inspect.isclass(it) and "Error" not in name]


def entries(section):
    """Each name, with the text of its arguments if it is shown as a call."""
    cells = " ".join(re.findall(r"^\| (.+?) \|", section, re.MULTILINE))
    return {it[1]: it[2] for it in re.finditer(r"`(\w+)(?:\((.*?)\))?`", cells)}


def top_level():
    topics = (text for title, text in SECTIONS.items() if "`" not in title and title != "Fixtures")
    return entries("".join(topics))


def members(kind):
    ours = [it for it in kind.__mro__ if it.__module__.startswith("ray_on_spark")]
    names = {name for it in ours for name in vars(it) if not name.startswith("model_")}
    names |= set(getattr(kind, "model_fields", ()))
    if dataclasses.is_dataclass(kind):
        names |= {it.name for it in dataclasses.fields(kind)}
    names |= set(re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(kind)))
    return {name for name in names if not name.startswith("_")}


def assert_shown_as_it_is(arguments, thing):
    assert (arguments is not None) == inspect.isfunction(thing), thing
    if arguments is None:
        return
    parameters = inspect.signature(thing).parameters.values()
    bare = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    real, shown = str(inspect.Signature(bare))[1:-1].split(", "), arguments.split(", ")
    if shown[-1] == "...":
        assert set(shown[:-1]) <= set(real), thing
    else:
        assert shown == real, thing


def test_it_has_the_packages_names():
    with_sections = {title.strip("`") for title in SECTIONS if "`" in title}
    assert top_level().keys() | with_sections == PUBLIC.keys()
    for name, arguments in top_level().items():
        assert_shown_as_it_is(arguments, PUBLIC[name])


@pytest.mark.parametrize("name", CLASSES)
def test_it_has_the_members_of_each_class(name):
    shown = entries(SECTIONS[f"`{name}`"])
    assert shown.keys() == members(PUBLIC[name])
    for member, arguments in shown.items():
        assert_shown_as_it_is(arguments, getattr(PUBLIC[name], member, None))


def test_it_has_the_fixtures():
    source = inspect.getsource(pytest_plugin)
    fixtures = re.findall(r"^@pytest\.fixture.*\ndef ([a-z]\w*)", source, re.MULTILINE)
    assert entries(SECTIONS["Fixtures"]).keys() == set(fixtures)
