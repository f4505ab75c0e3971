"""A polite crawler: evenly spaced requests to each host, and a pause when one asks for it.

The two sites are stand-ins on this machine.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fastlimit import LeakyBucket, Limiter

# With a capacity of 1 no request is admitted ahead of its time, so a pause holds back all that have not been sent.
per_host = Limiter(LeakyBucket("10/second", capacity=1))
start = time.monotonic()


def fetch(host: str, path: str) -> None:
    while True:
        per_host.acquire(host)
        connection = HTTPConnection(host)
        connection.request("GET", path)
        response = connection.getresponse()
        connection.close()
        print(f"{time.monotonic() - start:4.1f} s  {response.status}  {host}{path}\n", end="")
        if response.status != 429:
            return
        per_host.pause(host, seconds=int(response.headers["Retry-After"]))


class Site(BaseHTTPRequestHandler):
    complained = False

    def do_GET(self) -> None:
        if self.path == "/page/2" and not Site.complained:
            Site.complained = True
            self.send_response_only(429)
            self.send_header("Retry-After", "1")
        else:
            self.send_response_only(200)
        self.end_headers()


sites = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
for site in sites:
    threading.Thread(target=site.serve_forever, daemon=True).start()

pages = [(f"127.0.0.1:{site.server_port}", f"/page/{number}") for number in range(5) for site in sites]
with ThreadPoolExecutor(len(pages)) as pool:
    for job in [pool.submit(fetch, *page) for page in pages]:
        job.result()
