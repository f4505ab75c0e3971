"""Worker processes that share one limiter, and call a server as fast as it lets them."""

import asyncio
import json
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from threading import BrokenBarrierError

import httpx2

from fastlimit import Limiter
from fastlimit.http import decision_of
from fastlimit.httpx2 import AsyncRateLimitTransport
from tests.outbound.upstream import Llm, serving

MAX_TOKENS = 200


def run_fleet(worker, *arguments, processes=4, on_start=lambda: None, method="spawn"):
    """Each worker is an async function. It is given a barrier, at which it waits once it is ready."""
    context = multiprocessing.get_context(method)
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        ready = manager.Barrier(processes + 1, timeout=120)
        jobs = [pool.submit(_work, worker, ready, *arguments) for _ in range(processes)]
        with suppress(BrokenBarrierError):  # The worker that failed says why.
            ready.wait()
        on_start()
        return [job.result() for job in jobs]


def _work(worker, ready, *arguments):
    try:
        with suppress(BrokenBarrierError):
            return asyncio.run(worker(ready, *arguments))
    except BaseException:
        ready.abort()
        raise


def estimate(request):
    body = json.loads(request.content)
    return 1, len(body["messages"][0]["content"].split()) + body["max_tokens"]


def openai_caller(url, limiter):
    import openai

    transport = AsyncRateLimitTransport(limiter, cost=estimate)
    client = openai.AsyncOpenAI(base_url=url, api_key="none", http_client=httpx2.AsyncClient(transport=transport))
    create = client.chat.completions.create

    async def ask(**call):
        async with await create(**call, stream=True, stream_options={"include_usage": True}) as stream:
            usage = [chunk.usage async for chunk in stream][-1]
        await limiter.aio.settle(decision_of(stream.response), (1, usage.total_tokens))

    return client, ask


def anthropic_caller(url, limiter):
    import anthropic

    transport = AsyncRateLimitTransport(limiter, cost=estimate)
    client = anthropic.AsyncAnthropic(base_url=url, api_key="none", http_client=httpx2.AsyncClient(transport=transport))
    messages = client.messages

    async def ask(**call):
        async with messages.stream(**call) as stream:
            usage = (await stream.get_final_message()).usage
        await limiter.aio.settle(decision_of(stream.response), (1, usage.input_tokens + usage.output_tokens))

    return client, ask


def question(words):
    return {"model": "m", "max_tokens": MAX_TOKENS, "messages": [{"role": "user", "content": "word " * words}]}


async def llm_worker(ready, caller, url, limiter, seconds, tasks):
    """It first calls a server of its own, since an SDK's first call takes a quarter of a second of a shared core."""
    with serving(Llm(1, 2 * MAX_TOKENS, 1).handle) as own_url:
        client, ask = caller(own_url, Limiter("1/s", "1/s", store="null://"))
        async with client:
            await ask(**question(1))
    client, ask = caller(url, limiter)
    words = random.Random(1)

    async def keep_asking():
        while time.monotonic() < end:
            await ask(**question(words.randint(50, 350)))

    async with client:
        ready.wait()
        end = time.monotonic() + seconds
        await asyncio.gather(*(keep_asking() for _ in range(tasks)))


async def github_worker(ready, url, limiter, seconds, tasks):
    async def keep_getting():
        while True:
            await client.get(url)

    async with httpx2.AsyncClient(transport=AsyncRateLimitTransport(limiter), timeout=60) as client:
        ready.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                for _ in range(tasks):
                    group.create_task(keep_getting())
