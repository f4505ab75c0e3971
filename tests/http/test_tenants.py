"""examples/tenants.py on three uvicorn workers."""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import pytest

from tests.http.servers import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SharedStore")


def signed_app():
    """Each response names its worker."""
    from examples.tenants import app

    async def signed(scope, receive, send):
        time.sleep(0.003)  # so that the others take connections too
        worker = b"worker", b"%d" % os.getpid()
        await app(scope, receive, lambda message: send({**message, "headers": [*message.get("headers", ()), worker]}))

    return signed


def test_the_service(tmp_path):
    def call(user, url, method="GET"):
        return client.request(method, url, headers={"Authorization": f"Bearer token-of-{user}"})

    def codes(user, count):
        return Counter(response.status_code for response in pool.map(call, [user] * count, ["/items"] * count))

    def left(user):
        return {name: each["remaining"] for name, each in call(user, "/usage").json().items()}

    with (
        serving("uvicorn", f"{__name__}:signed_app", workers=3, STORE=f"shared://{tmp_path}") as url,
        httpx.Client(base_url=url, headers={"Connection": "close"}, timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        workers = set()
        while len(workers) < 3:
            workers |= {response.headers["worker"] for response in pool.map(call, ["nobody"] * 8, ["/items"] * 8)}
            time.sleep(0.1)
        assert call("nobody", "/items").status_code == 401

        with ExitStack() as streams:
            export = "GET", "/export?rows=3000"
            headers = {"Authorization": "Bearer token-of-ada"}
            opened = [streams.enter_context(client.stream(*export, headers=headers)) for _ in range(3)]
            assert [response.status_code for response in opened] == [200, 200, 429]
            assert left("ada") == {"user": 3, "org": 6, "month": 998, "at_once": 0}
        while left("ada")["at_once"] < 2:
            time.sleep(0.01)

        # Ada's refusals cost Acme nothing, so Bo gets all that it has left.
        for user in ("ada", "bo"):
            admitted = codes(user, 20)[200]  # Some may find both places taken.
            while (last := call(user, "/items")).is_success or last.headers["retry-after"] == "1":
                admitted += last.is_success
            assert admitted == 3
        assert left("bo") == {"user": 2, "org": 0, "month": 992, "at_once": 2}

        assert codes("cy", 210) == {200: 200, 429: 10}
        today = datetime.now(ZoneInfo("Europe/Paris")).replace(hour=0, minute=0, second=0, microsecond=0)
        next_month = (today.replace(day=1) + timedelta(32)).replace(day=1)
        reset = int(call("cy", "/items").headers["x-ratelimit-reset"])
        assert reset - next_month.timestamp() in (0, 1)  # A worker's clock may be a little ahead of the store's.

        assert call("bo", "/bans/ada?seconds=900", "POST").status_code == 403
        assert call("ada", "/bans/bo?seconds=900", "POST").status_code == 204
        assert all(int(each.headers["retry-after"]) > 800 for each in pool.map(call, ["bo"] * 20, ["/items"] * 20))
        assert call("ada", "/usage").json()["user"]["retry_after"] <= 60
