from contextlib import closing

import pytest


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    from tests.gpu.engines import Engines

    with closing(Engines(tmp_path_factory.mktemp("engines"))) as started:
        yield started


def pytest_collection_modifyitems(items):
    """The soak runs while the engines do, so it comes right before the tests that wait for them."""
    waiting = [item for item in items if "engines" in item.fixturenames]
    for soak in [item for item in items if "beside_the_engines" in item.fixturenames and waiting]:
        items.remove(soak)
        items.insert(items.index(waiting[0]), soak)


@pytest.fixture
def beside_the_engines(request):
    """Starts the engines now, if a later test will wait for them."""
    if any("engines" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("engines")
