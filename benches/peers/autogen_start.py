"""AutoGen core's time from the start of a process to its first reply. Its exit is not counted."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path


def milliseconds_to_reply() -> float:
    command = [sys.executable, str(Path(__file__).with_name("autogen_agents.py"))]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stdout.readline() == "hello\n"
        return (time.perf_counter() - began) * 1e3


if __name__ == "__main__":
    _warm_up, *samples = [milliseconds_to_reply() for _ in range(8)]
    print(json.dumps({"first_reply_ms": round(statistics.median(samples), 1)}))
