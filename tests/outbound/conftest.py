import asyncio
import inspect

import pytest

from tests.outbound.clients import CLIENTS
from tests.outbound.upstream import Echo, serving


def pytest_pyfunc_call(pyfuncitem):
    """Runs an async test."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.fixture(params=CLIENTS)
def connect(request):
    return CLIENTS[request.param]


@pytest.fixture
def echo():
    server = Echo()
    with serving(server.handle) as server.address:
        yield server
