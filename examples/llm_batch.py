"""A batch of LLM calls under limits on both requests and tokens: reserve an estimate, then settle the real use.

It needs the openai package. The provider is a stand-in, and the limits are per second so that this ends soon.
"""

import asyncio
import json
import random
import time

import httpx2
from openai import AsyncOpenAI

from fastlimit import Limiter, TokenBucket
from fastlimit.http import decision_of
from fastlimit.httpx2 import AsyncRateLimitTransport

llm = Limiter(TokenBucket("20/second"), TokenBucket("8000/second"))  # requests, tokens


def estimate(request: httpx2.Request) -> tuple[int, int]:
    return 1, len(request.content) // 4 + json.loads(request.content)["max_tokens"]


async def provider(request: httpx2.Request) -> httpx2.Response:
    await asyncio.sleep(0.05)
    return httpx2.Response(200, json={"usage": {"total_tokens": len(request.content) // 4 + random.randrange(50, 400)}})


async def ask(client: AsyncOpenAI, prompt: str) -> int:
    """Returns the tokens used."""
    raw = await client.chat.completions.with_raw_response.create(
        model="any", messages=[{"role": "user", "content": prompt}], max_tokens=1000
    )
    usage, decision = raw.parse().usage, decision_of(raw)
    assert usage
    assert decision
    await llm.aio.settle(decision, (1, usage.total_tokens))  # What was not used goes to the next in line at once.
    return usage.total_tokens


async def main() -> None:
    # For the real provider, leave out the inner transport, the URL and the key.
    http_client = httpx2.AsyncClient(
        transport=AsyncRateLimitTransport(llm, cost=estimate, transport=httpx2.MockTransport(provider))
    )
    async with AsyncOpenAI(http_client=http_client, base_url="http://127.0.0.1", api_key="none") as client:
        start = time.monotonic()
        used = await asyncio.gather(*(ask(client, "word " * random.randrange(100, 300)) for _ in range(30)))
    print(f"{len(used)} calls used {sum(used):,} tokens in {time.monotonic() - start:.1f} s")


asyncio.run(main())
