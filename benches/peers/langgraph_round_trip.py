"""LangGraph's round trips: two nodes, unsigned, with each step synced to SQLite before the next."""

import itertools
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import StateGraph

from throughput import Echo, report


class Exchange(TypedDict, total=False):
    sent: str
    received: str


@asynccontextmanager
async def graph(folder: Path) -> AsyncIterator[Echo]:
    threads = map(str, itertools.count())
    # The text enters at the first node, so that the input's checkpoint does not store it once more.
    outbox: dict[str, str] = {}

    async def sender(state: Exchange, config: RunnableConfig) -> Exchange:
        return {"sent": outbox.pop(config["configurable"]["thread_id"])}

    async def echoer(state: Exchange) -> Exchange:
        return {"received": state["sent"]}

    steps = StateGraph(Exchange).add_sequence([sender, echoer]).set_entry_point("sender").set_finish_point("echoer")
    async with AsyncSqliteSaver.from_conn_string(str(folder / "langgraph.db")) as checkpoints:
        await checkpoints.conn.execute("PRAGMA synchronous = FULL")
        compiled = steps.compile(checkpointer=checkpoints)

        async def echo(text: str) -> str:
            thread = next(threads)
            outbox[thread] = text
            end = await compiled.ainvoke(Exchange(sent=""), {"configurable": {"thread_id": thread}}, durability="sync")
            return str(end["received"])

        yield echo


if __name__ == "__main__":
    # A user's own tracing would send every step to a server.
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    report(graph)
