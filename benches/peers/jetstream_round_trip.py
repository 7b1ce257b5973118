"""JetStream's round trips from Python: two durable consumers of a file stream, unsigned, with no sync for each."""

import asyncio
import itertools
import json
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import nats
from nats.aio.msg import Msg

from throughput import Echo, report


@contextmanager
def server(folder: Path) -> Iterator[str]:
    """Runs a nats-server on a port of its choice, and gives its URL."""
    command = ["nats-server", "--jetstream", "--addr=127.0.0.1", "--port=-1"]
    command += [f"--store_dir={folder}", f"--ports_file_dir={folder}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield announced_url(folder)
        finally:
            process.kill()


def announced_url(folder: Path) -> str:
    for _ in range(200):
        for ports in folder.glob("*.ports"):
            if text := ports.read_text():
                return str(json.loads(text)["nats"][0])
        time.sleep(0.05)
    raise TimeoutError("nats-server did not start")


@asynccontextmanager
async def consumers(folder: Path) -> AsyncIterator[Echo]:
    numbers = itertools.count()
    replies: dict[str, asyncio.Future[bytes]] = {}

    with server(folder) as url:
        async with await nats.connect(url) as connection, asyncio.TaskGroup() as answers:
            jetstream = connection.jetstream()

            async def answer(task: Msg) -> None:
                await jetstream.publish("replies", task.data)
                await task.ack()

            async def take_task(task: Msg) -> None:
                # A subscription's callbacks run one at a time.
                answers.create_task(answer(task))

            async def take_reply(reply: Msg) -> None:
                await reply.ack()
                number, _, body = reply.data.partition(b" ")
                replies.pop(number.decode()).set_result(body)

            async def echo(text: str) -> str:
                number, reply = str(next(numbers)), asyncio.Future[bytes]()
                replies[number] = reply
                await jetstream.publish("tasks", f"{number} {text}".encode())
                return (await reply).decode()

            await jetstream.add_stream(name="bench", subjects=["tasks", "replies"], storage="file")
            for subject, take in (("tasks", take_task), ("replies", take_reply)):
                await jetstream.subscribe(subject, durable=subject, cb=take, manual_ack=True)
            yield echo


if __name__ == "__main__":
    report(consumers)
