"""A polite crawler: each host gets the delay that its robots.txt asks for, and a pause when it asks for one.

The two sites are stand-ins on this machine.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.robotparser import RobotFileParser

from fastlimit import Limiter, Rate, TokenBucket
from fastlimit.http import follow

hosts = Limiter(TokenBucket("1/second"))
start = time.monotonic()


def fetch(limiter: Limiter, host: str, path: str) -> str:
    while True:
        limiter.acquire(host)
        with closing(HTTPConnection(host)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            text = response.read().decode()
        follow(limiter, host, response)
        print(f"{time.monotonic() - start:4.1f} s  {response.status}  {host}{path}\n", end="")
        if response.status != 429:
            return text


def crawl(host: str) -> None:
    robots = RobotFileParser()
    robots.parse(fetch(hosts, host, "/robots.txt").splitlines())
    count, seconds = robots.request_rate("mybot") or (1, float(robots.crawl_delay("mybot") or 1))
    limiter = hosts.using(TokenBucket(Rate(count, seconds), burst=1))
    for number in range(3):
        fetch(limiter, host, f"/page/{number}")


class Site(BaseHTTPRequestHandler):
    rule = "Crawl-delay: 1"
    complained = True

    def do_GET(self) -> None:
        if self.path == "/page/1" and not self.complained:
            type(self).complained = True
            self.send_response_only(429)
            self.send_header("Retry-After", "1")
        else:
            self.send_response_only(200)
        self.end_headers()
        self.wfile.write(f"User-agent: *\n{self.rule}\n".encode())


class TouchySite(Site):
    rule = "Request-rate: 10/1"
    complained = False


sites = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for handler in (Site, TouchySite)]
for site in sites:
    threading.Thread(target=site.serve_forever, daemon=True).start()

with ThreadPoolExecutor() as pool:
    list(pool.map(crawl, [f"127.0.0.1:{site.server_port}" for site in sites]))
