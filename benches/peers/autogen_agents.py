"""Two AutoGen core agents, in memory and unsigned. As a program, it prints one reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from autogen_core import AgentId, MessageContext, RoutedAgent, SingleThreadedAgentRuntime, message_handler


@dataclass
class Mail:
    body: str


# The ignores are for a type check without the peers installed.
class Echoer(RoutedAgent):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__("Replies with what it was sent")

    @message_handler  # type: ignore[misc, untyped-decorator, unused-ignore]
    async def on_mail(self, message: Mail, ctx: MessageContext) -> Mail:
        return Mail(message.body)


@asynccontextmanager
async def agents() -> AsyncIterator[Callable[[str], Awaitable[str]]]:
    runtime = SingleThreadedAgentRuntime()
    sender, recipient = [AgentId(await Echoer.register(runtime, name, Echoer), "only") for name in ("sender", "echo")]

    async def echo(text: str) -> str:
        reply: Mail = await runtime.send_message(Mail(text), recipient, sender=sender)
        return reply.body

    runtime.start()
    try:
        yield echo
    finally:
        await runtime.stop()


async def first_reply() -> None:
    async with agents() as echo:
        print(await echo("hello"), flush=True)


if __name__ == "__main__":
    asyncio.run(first_reply())
