"""Counts a peer's round trips as benches/src/mail.rs counts Rhizo's."""

import asyncio
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

Echo = Callable[[str], Awaitable[str]]

SECONDS_EACH_RUN = 3
NUMBERS = itertools.count()


def new_text() -> str:
    return str(next(NUMBERS)).ljust(1024, "x")


async def one_run(echo: Echo, in_flight: int) -> float:
    began = time.perf_counter()

    async def keep_sending() -> int:
        replies = 0
        while time.perf_counter() < began + SECONDS_EACH_RUN:
            text = new_text()
            assert await echo(text) == text
            replies += 1
        return replies

    counts = await asyncio.gather(*[keep_sending() for _ in range(in_flight)])
    return sum(counts) / (time.perf_counter() - began)


async def rates(peer: AbstractAsyncContextManager[Echo]) -> dict[str, int]:
    measured = {}
    async with peer as echo:
        for _ in range(20):
            await echo(new_text())
        for in_flight in (64, 1):
            runs = [await one_run(echo, in_flight) for _ in range(3)]
            measured[f"per_second_{in_flight}"] = round(statistics.median(runs))
    return measured


def report(start: Callable[[Path], AbstractAsyncContextManager[Echo]]) -> None:
    """Prints the rates as JSON. The peer's files go under the first argument, since /tmp may be in memory."""
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        print(json.dumps(asyncio.run(rates(start(Path(folder))))))
