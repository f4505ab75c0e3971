"""Servers on loopback that enforce their own limits, with none of our code."""

import asyncio
import json
import math
import random
import socket
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from urllib.parse import urlencode

from aiohttp import web


@contextmanager
def serving(handler):
    """Runs an aiohttp handler in a thread, and yields its URL."""
    listener, loop, stop = (
        socket.create_server(("127.0.0.1", 0), backlog=1024),
        asyncio.new_event_loop(),
        asyncio.Event(),
    )

    async def serve():
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        await stop.wait()
        await runner.cleanup()

    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=loop.run_until_complete, args=(serve(),))
    thread.start()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


class Bucket:
    def __init__(self, limit, period):
        self.limit, self.rate, self._level, self._at = limit, limit / period, limit, time.time()

    @property
    def level(self):
        now = time.time()
        self._level, self._at = min(self.limit, self._level + self.rate * (now - self._at)), now
        return self._level

    def add(self, amount):
        self._level = min(self.limit, self.level + amount)

    def wait_for(self, amount):
        return max(amount - self.level, 0) / self.rate


class Llm:
    """Speaks OpenAI's and Anthropic's protocols, with a bucket of requests and one of tokens.

    A call is charged its prompt's words and `max_tokens`, and gets back what it did not use once it has ended.
    """

    def __init__(self, requests, tokens, period, jitter=0.0, latency=0.0):
        self.buckets = {"requests": Bucket(requests, period), "tokens": Bucket(tokens, period)}
        self.jitter, self.latency, self.random = jitter, latency, random.Random(1)
        self.served, self.refused = [], []  # (time, tokens) and times

    def charge(self, tokens):
        """Returns the seconds to wait, which are 0 if it was charged."""
        costs = list(zip(self.buckets.values(), (1, tokens), strict=True))
        if not (wait := max(bucket.wait_for(cost) for bucket, cost in costs)):
            for bucket, cost in costs:
                bucket.add(-cost)
        return wait

    def headers(self, anthropic):
        fields = {}
        for unit, bucket in self.buckets.items():
            full = bucket.wait_for(bucket.limit)
            instant = datetime.fromtimestamp(math.ceil(time.time() + full), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            reset = instant if anthropic else f"{full:.3f}s" if full >= 1 else f"{full * 1000:.0f}ms"
            left = round(int(bucket.level), -3 if anthropic and unit == "tokens" else 0)  # as Anthropic rounds
            for part, value in (("limit", bucket.limit), ("remaining", left), ("reset", reset)):
                fields[f"anthropic-ratelimit-{unit}-{part}" if anthropic else f"x-ratelimit-{part}-{unit}"] = str(value)
        return fields

    async def handle(self, request):
        body, anthropic = await request.json(), request.path.endswith("/messages")
        prompt, most = len(body["messages"][0]["content"].split()), body["max_tokens"]
        await asyncio.sleep(self.random.uniform(0, self.jitter))
        wait, output = self.charge(prompt + most), self.random.randint(most // 2, most)
        headers = self.headers(anthropic)
        if wait:
            self.refused.append(time.time())
            headers |= {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1000))}
            return web.json_response({"error": {"type": "rate_limit_error"}}, status=429, headers=headers)
        self.served.append((time.time(), prompt + output))
        await asyncio.sleep(self.random.uniform(0, self.jitter))
        whole, events = (anthropic_reply if anthropic else openai_reply)(prompt, output)
        if not body.get("stream"):
            await asyncio.sleep(self.latency)
            self.buckets["tokens"].add(most - output)
            return web.json_response(whole, headers=headers)
        response = web.StreamResponse(headers=headers | {"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(events[0].encode())
        await asyncio.sleep(self.latency * self.random.uniform(0.5, 1.5))
        self.buckets["tokens"].add(most - output)
        await response.write("".join(events[1:]).encode())
        return response


def openai_reply(prompt, output):
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    head, text = {"id": "1", "created": 0, "model": "m"}, {"role": "assistant", "content": "Hello"}
    whole = head | {"choices": [{"index": 0, "message": text, "finish_reason": "stop"}], "usage": usage}
    chunks = [head | {"choices": [{"index": 0, "delta": text}]}, head | {"choices": [], "usage": usage}]
    return whole, [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")]


def anthropic_reply(prompt, output):
    usage, text = {"input_tokens": prompt, "output_tokens": output}, {"type": "text", "text": "Hello"}
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": text},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return message | {"content": [text]}, [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


class GitHub:
    """Fixed windows, of which the first began with the first request and is part spent. It refuses with a 403."""

    def __init__(self, limit, period, spent, jitter=0.0):
        self.limit, self.period, self.used, self.jitter = limit, period, spent, jitter
        self.random, self.reset = random.Random(1), None
        self.served, self.refused = [], []  # each one's window, and times

    async def handle(self, request):
        await asyncio.sleep(self.random.uniform(0, self.jitter))
        now = time.time()
        if self.reset is None or now >= self.reset:
            self.used, self.reset = 0 if self.reset else self.used, math.ceil(now + self.period)
        allowed = self.used < self.limit
        self.used += allowed
        self.served.append(self.reset) if allowed else self.refused.append(now)
        numbers = {"limit": self.limit, "remaining": self.limit - self.used, "used": self.used, "reset": self.reset}
        headers = {f"x-ratelimit-{name}": str(number) for name, number in numbers.items()}
        await asyncio.sleep(self.random.uniform(0, self.jitter))
        return web.json_response({}, status=200 if allowed else 403, headers=headers)


class Echo:
    """Answers with the status and headers in the query. `hold` keeps back the headers or the body until `go` is set."""

    def __init__(self):
        self.address, self.arrivals, self.go = None, [], threading.Event()

    def url(self, *headers, **options):
        return f"{self.address}/?{urlencode([*headers, *options.items()])}"

    async def handle(self, request):
        self.arrivals.append(time.monotonic())
        asked = request.query.copy()
        hold, fault = asked.pop("hold", None), asked.pop("fault", None)
        response = web.StreamResponse(status=int(asked.pop("status", 200)), headers=asked)
        await self._hold(hold == "headers")
        if fault != "headers":
            await response.prepare(request)
            await response.write(b"" if response.status == 204 else b"body")
            await self._hold(hold == "body")
        if fault:
            request.transport.abort()
        return response

    async def _hold(self, asked):
        while asked and not self.go.is_set():
            await asyncio.sleep(0.005)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
