"""AutoGen core's round trips."""

from autogen_agents import agents
from throughput import report

if __name__ == "__main__":
    report(lambda _folder: agents())
