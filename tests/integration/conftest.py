import pytest

from tests.support.sparks import spark_session


@pytest.fixture(scope="module")
def spark():
    """A module that needs another kind has a fixture of its own."""
    with spark_session("local[2]") as session:
        yield session
