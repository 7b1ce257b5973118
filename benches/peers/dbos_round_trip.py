"""Round trips of a child workflow in DBOS, on SQLite, which is its embedded default."""

import json
import statistics
import sys
import tempfile
import time

from dbos import DBOS

from throughput import new_text


def echo(text: str) -> str:
    return text


durable_echo = DBOS.workflow()(echo)


def send(count: int) -> None:
    for _ in range(count):
        text = new_text()
        assert durable_echo(text) == text


durable_send = DBOS.workflow()(send)


def rate(in_flight: int, each: int) -> float:
    began = time.perf_counter()
    for handle in [DBOS.start_workflow(durable_send, each) for _ in range(in_flight)]:
        handle.get_result()
    return in_flight * each / (time.perf_counter() - began)


def median_rate(in_flight: int, each: int) -> int:
    return round(statistics.median(rate(in_flight, each) for _ in range(3)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        DBOS(config={"name": "peer", "system_database_url": f"sqlite:///{folder}/dbos.sqlite", "log_level": "ERROR"})
        DBOS.launch()
        print(json.dumps({"per_second_64": median_rate(64, 5), "per_second_1": median_rate(1, 200)}))
        DBOS.destroy()
