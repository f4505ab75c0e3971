"""A batch of LLM calls under limits on both requests and tokens: reserve an estimate, then settle the real use.

The model is a stand-in, and the limits are per second so that this ends soon.
"""

import asyncio
import random
import time

from fastlimit import Limiter

MAX_OUTPUT_TOKENS = 1000
llm = Limiter("20/second", "8000/second")  # requests, tokens


async def complete(prompt_tokens: int) -> int:
    """Returns the tokens used."""
    await asyncio.sleep(0.05)
    return prompt_tokens + random.randrange(50, 400)


async def ask(prompt_tokens: int) -> int:
    ticket = await llm.aio.acquire(cost=(1, prompt_tokens + MAX_OUTPUT_TOKENS))
    used = await complete(prompt_tokens)
    await llm.aio.settle(ticket, (1, used))  # what was not used goes to the next in line at once
    return used


async def main() -> None:
    start = time.monotonic()
    used = await asyncio.gather(*(ask(random.randrange(100, 300)) for _ in range(30)))
    print(f"{len(used)} calls used {sum(used):,} tokens in {time.monotonic() - start:.1f} s")


asyncio.run(main())
