"""The `ray_cluster` and `ray_cluster_factory` fixtures. Nothing heavy loads until one is used."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import ray_on_spark

from .console.text import printable
from .errors import refuse_windows, with_short_tracebacks

if TYPE_CHECKING:
    from .cluster import RayCluster

_OPTIONS = {
    "config": "YAML file of settings for the Ray cluster",
    "workers": "number of Ray workers (default: 1)",
    "cpus": "CPUs of each Ray worker (default: one Spark task's)",
    "master": "Spark master, where the project has no `spark` fixture (default: local[4])",
}
_FIXTURES = {"ray_cluster", "ray_cluster_factory"}
_LOG_LINES = 40
# The start of a record in Ray's Python or C++ logs, or the line that begins another log file.
_RECORD = re.compile(r"\[?\d{4}-\d\d-\d\d [\d:,]+\s+(?P<level>[A-Z])|--- \S+\.(?P<kind>\w+)$")
_HARMLESS = re.compile(  # Ray logs these whenever there is no dashboard or network
    "Dropping the empty legacy field|Failed to determine local IP|Get dashboard http address failed"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ray-on-spark")
    for name, text in _OPTIONS.items():
        group.addoption(f"--ray-cluster-{name}", help=text)
        parser.addini(f"ray_cluster_{name}", text)


@pytest.fixture(scope="session")
def ray_cluster(request: pytest.FixtureRequest, _ray_cluster_spark: Any) -> Iterator[RayCluster]:
    """A Ray cluster on Spark that all tests share. Ray is already connected to it."""
    with _connected(request.config, _ray_cluster_spark, {}) as cluster:
        yield cluster


@pytest.fixture
def ray_cluster_factory(
    request: pytest.FixtureRequest, _ray_cluster_spark: Any
) -> Iterator[Callable[..., RayCluster]]:
    """Starts a connected cluster from the keywords of `start_cluster`, for one test.

    Each call closes the cluster of the call before. Meanwhile the shared cluster has no workers.
    """
    from .driver.active import set_aside

    with contextlib.ExitStack() as aside, contextlib.ExitStack() as own:

        @with_short_tracebacks
        def start(**settings: Any) -> RayCluster:
            own.close()
            aside.enter_context(set_aside())
            return own.enter_context(_connected(request.config, _ray_cluster_spark, settings))

        yield start


@pytest.fixture(scope="session")
def _ray_cluster_spark(request: pytest.FixtureRequest) -> Iterator[Any]:
    refuse_windows()
    from .driver.embedded_spark import embedded_spark

    with contextlib.ExitStack() as stack:
        try:
            spark = request.getfixturevalue("spark")
        except pytest.FixtureLookupError as error:
            if error.argname != "spark":
                raise
            master = _option(request.config, "master") or "local[4]"
            spark = stack.enter_context(embedded_spark(master))
        yield spark


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Fails a test whose shared cluster was closed, which Ray would replace with a local one."""
    shared = getattr(item, "funcargs", {}).get("ray_cluster")  # it may be the project's own
    if type(shared).__module__ == "ray_on_spark.cluster" and shared and shared.is_shutdown:
        pytest.fail(
            f"{shared.events()[-1].message} All tests share it: one that ends its cluster "
            "needs ray_cluster_factory.",
            pytrace=False,
        )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Adds Ray's logs to the report of a failed test."""
    report = (yield).get_result()
    uses_ray = _FIXTURES.intersection(getattr(item, "fixturenames", ()))
    if report.failed and report.when == "call" and uses_ray:
        cluster = ray_on_spark.active_cluster()
        for name, text in cluster.get_logs().items() if cluster else ():
            is_whole = item.config.getoption("verbose") >= 2
            lines = text.splitlines() if is_whole else list(_problem_lines(text))
            shown = "\n".join(line[:300] for line in lines[-_LOG_LINES:])
            section = printable(shown) or "No warnings. -vv shows the other lines."
            report.sections.append((f"Captured Ray log {name}", section))


def _problem_lines(log: str) -> Iterator[str]:
    """A log's warnings, errors and crashes, with the lines that continue them."""
    is_problem = is_harmless = False
    for line in log.splitlines():
        if (record := _RECORD.match(line)) and record["kind"]:
            is_problem, is_harmless = record["kind"] == "err", False
            continue
        if record:
            is_problem, is_harmless = record["level"] in "WEFC", bool(_HARMLESS.search(line))
        is_problem |= line.startswith("Traceback")
        if is_problem and not is_harmless:
            yield line


def _option(config: pytest.Config, name: str) -> Any:
    flag, ini = config.getoption(f"ray_cluster_{name}"), config.getini(f"ray_cluster_{name}")
    if flag is None and ini and name == "config" and config.inipath:
        return config.inipath.parent / ini
    return flag or ini or None


@contextlib.contextmanager
def _connected(config: pytest.Config, spark: Any, settings: dict[str, Any]) -> Iterator[RayCluster]:
    import ray

    from .cluster import launch
    from .config.sources import load_config
    from .driver.auth.variables import environment
    from .driver.embedded_spark import NO_USAGE_REPORTS

    file = settings.pop("config", None) or _option(config, "config")
    given = {"cpus": _option(config, "cpus"), **settings}
    if not {"min_workers", "max_workers", "groups"} & settings.keys():
        given["min_workers"] = given["max_workers"] = _option(config, "workers")
    defaults: dict[str, Any] = {"dashboard": False, "progress": False}
    chosen = load_config(given, file, defaults)
    if not chosen.groups and chosen.max_workers is None:
        defaults["max_workers"] = max(1, chosen.min_workers or 0)
    with (
        environment(NO_USAGE_REPORTS),
        launch(spark, load_config(given, file, defaults)).cluster as cluster,
    ):
        ray.init()
        yield cluster
