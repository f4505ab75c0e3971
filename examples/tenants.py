"""A multi-tenant API: limits for each user and organisation, with each organisation's own numbers.

    uvicorn examples.tenants:app --workers 4
    curl -i -H "Authorization: Bearer token-of-ada" localhost:8000/items
    fastlimit reset examples.tenants:api --tuple user=acme user=bo  # lifts a ban

Set STORE=redis://... to share the limits between hosts. Run as a script, it sends itself a few requests.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fastlimit import Concurrency, FixedWindow, Limiter, Policy, SlidingLog
from fastlimit.asgi import RateLimitMiddleware
from fastlimit.fastapi import RESPONSES, RateLimit


def plan(*, per_user: int, per_org: int, monthly: int, at_once: int, tz: str = "UTC") -> tuple[Policy, ...]:
    return (
        SlidingLog(f"{per_user}/minute", per="user"),
        SlidingLog(f"{per_org}/minute", per="org"),
        FixedWindow(f"{monthly}/month", tz=tz, per="org"),
        Concurrency(at_once, timeout=600, per="org"),
    )


class User(NamedTuple):
    name: str
    org: str
    is_admin: bool = False


# These stand for your database.
FREE = plan(per_user=5, per_org=8, monthly=1000, at_once=2)
PLANS = {"acme": FREE, "globex": plan(per_user=600, per_org=3000, monthly=200, at_once=20, tz="Europe/Paris")}
USERS = {
    "token-of-ada": User("ada", "acme", is_admin=True),
    "token-of-bo": User("bo", "acme"),
    "token-of-cy": User("cy", "globex"),
}

STORE = "memory://" if __name__ == "__main__" else os.environ.get("STORE", "shared://tenants")
addresses = Limiter("6000/minute", name="addresses", store=STORE)
api = Limiter(*FREE, name="api", store=STORE)


async def current_user(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> User:
    if bearer.credentials not in USERS:
        raise HTTPException(401)
    return USERS[bearer.credentials]


Caller = Annotated[User, Depends(current_user)]


async def limiter_of(user: Caller) -> Limiter:
    """The counts are the same whatever the numbers, so a change of plan forgives nothing."""
    return api.using(*PLANS[user.org])


async def keys_of(user: Caller) -> dict[str, Any]:
    return {"user": (user.org, user.name), "org": user.org}


# One decision covers all four policies, so a user who is refused costs the organisation nothing.
metered = APIRouter(dependencies=[Depends(RateLimit(limiter_of, key=keys_of))])


@metered.get("/items")
async def items() -> list[str]:
    return ["anvil", "rocket"]


@metered.get("/export")
async def export(rows: Annotated[int, Query(ge=0, le=3000)] = 10) -> StreamingResponse:
    """It holds a place until its last row is sent or its client leaves. The longest takes half the timeout."""

    async def lines() -> AsyncIterator[str]:
        for row in range(rows):
            yield f"{row}\n"
            await asyncio.sleep(0.1)

    return StreamingResponse(lines(), media_type="text/csv")


app = FastAPI(responses=RESPONSES)
app.add_middleware(RateLimitMiddleware, limiter=addresses)  # This one also counts requests with a wrong token.
app.include_router(metered)


@app.get("/usage")
async def usage(
    limiter: Annotated[Limiter, Depends(limiter_of)], keys: Annotated[dict[str, Any], Depends(keys_of)]
) -> dict[str, Any]:
    """It charges nothing, so a caller who is being refused can see why."""
    decisions = await limiter.aio.usage(keys)
    return {
        name: {"limit": each.limit, "remaining": each.remaining, "retry_after": each.retry_after}
        for name, each in zip(("user", "org", "month", "at_once"), decisions, strict=True)
    }


@app.post("/bans/{name}", status_code=204)
async def ban(admin: Caller, name: str, seconds: Annotated[int, Query(gt=0, le=86_400)]) -> None:
    """An administrator bans a user of their own organisation, in every worker."""
    if not admin.is_admin:
        raise HTTPException(403)
    await api.aio.pause({"user": (admin.org, name)}, seconds=seconds)


if __name__ == "__main__":
    from fastapi.testclient import TestClient

    ada, bo = (
        TestClient(app, client=("127.0.0.1", 5000), headers={"Authorization": f"Bearer token-of-{name}"})
        for name in ("ada", "bo")
    )
    print("Ada has 5 a minute:", [ada.get("/items").status_code for _ in range(7)])
    print("Bo has the 3 that Acme has left:", [bo.get("/items").status_code for _ in range(4)])
    ada.post("/bans/bo?seconds=900")
    print("Once banned, Bo is told to wait", bo.get("/items").headers["Retry-After"], "seconds")
    print("Ada's usage:", ada.get("/usage").json())
