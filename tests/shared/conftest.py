import pytest

from fastlimit import Limiter, SharedStore
from tests.shared.mounts import mounted


@pytest.fixture
def shared(tmp_path):
    def shared(*policies, name="api", **options):
        return Limiter(*policies, name=name, store=SharedStore(tmp_path), **options)

    return shared


@pytest.fixture(params=["the tests' own", "overlay", "tmpfs", "ramfs"])
def each_file_system(request, tmp_path):
    """Puts each under `tmp_path` in turn."""
    if " " in request.param:
        yield
    else:
        with mounted(request.param, tmp_path):
            yield
