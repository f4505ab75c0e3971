"""A download held to a byte rate: each chunk costs its size. The server is a stand-in on this machine."""

import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

from fastlimit import Limiter, Rate, TokenBucket

CHUNK = 16 * 1024
bandwidth = Limiter(TokenBucket(Rate(1_000_000, 1), burst=4 * CHUNK))


class Files(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(bytes(1_500_000))


server = HTTPServer(("127.0.0.1", 0), Files)
threading.Thread(target=server.handle_request, daemon=True).start()
connection = HTTPConnection("127.0.0.1", server.server_port)
connection.request("GET", "/large-file")

start, size = time.monotonic(), 0
with connection.getresponse() as response:
    while chunk := response.read(CHUNK):
        bandwidth.acquire(cost=len(chunk))
        size += len(chunk)
print(f"{size:,} bytes in {time.monotonic() - start:.2f} s")
