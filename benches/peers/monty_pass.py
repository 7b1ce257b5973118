"""Wall time of a fresh Monty session that evaluates 1+1, from a warm pool."""

import json
import statistics
import time

from pydantic_monty import Monty


def microseconds(pool: Monty) -> float:
    began = time.perf_counter()
    for _ in range(500):
        with pool.checkout() as session:
            assert session.feed_run("1+1") == 2
    return (time.perf_counter() - began) / 500 * 1e6


with Monty() as pool:
    print(json.dumps({"microseconds": round(statistics.median(microseconds(pool) for _ in range(5)))}))
