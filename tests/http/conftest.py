import pytest


@pytest.fixture(scope="module", params=["shared", "redis"])
def store_url(request, tmp_path_factory):
    """Of each store that workers can share."""
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return f"shared://{tmp_path_factory.mktemp('limits')}"
