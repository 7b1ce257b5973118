#!/usr/bin/env python3
"""Runs two services of one mesh under a light load, kills one again and again, and checks that the other stays flat.

The binary is $RHIZO, or else the release build. Needs Linux.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

TARGET = Path(__file__).resolve().parent.parent / (os.environ.get("CARGO_TARGET_DIR") or "target")
RHIZO = Path(os.environ.get("RHIZO") or TARGET / "release/rhizo").resolve()

SECONDS_PER_ROUND, SECONDS_PER_KILL, SECONDS_PER_GC = 1.5, 15, 60
MEMORY_GROWTH, A_FEW = 1.2, 3
PR_SET_CHILD_SUBREAPER = 36

FIRST = """
[node]
name = "first"
listen = "127.0.0.1:0"

[agents.lead]
script = "lead.js"

[agents.worker]
script = "worker.js"
tools = { shell = "read" }
"""

SECOND = """
[agents.worker]
script = "worker.js"
tools = { shell = "read" }
remote = true
"""

LEAD = """
const { number, hang } = task.input;
const workers = ["worker", "worker@second"];
const doomed = await mesh.start({ to: workers[number % 2], input: { number, hang: true } });
const replies = await Promise.all(workers.map((to, place) => mesh.delegate({ to, input: { number: number + place } })));
if (hang) await sleep(3_600_000);
await mesh.cancel(doomed);
return { replies, doomed: (await mesh.wait(doomed)).outcome };
"""

WORKER = """
const { number, hang } = task.input;
let cut_off = 0;
async function run(command) {
  for (;; cut_off++) {
    try {
      return await shell.run(command);
    } catch (error) {
      if (error.code !== "OutcomeUnknown") throw error;
    }
  }
}
await run({ command: "sleep 86400", background: true });
if (hang) await sleep(3_600_000);
const { stdout } = await run({ command: `sleep 86400 & sleep 0.2; echo $((${number} * ${number}))` });
return { square: Number(stdout), cut_off };
"""


class Failure(Exception):
    """The run cannot go on."""


class Sample(NamedTuple):
    memory_mb: float
    descriptors: float
    threads: float
    processes: float
    ledger_mb: float


class Node:
    def __init__(self, folder: Path, fleet: str) -> None:
        self.folder, self.pid = folder, 0
        folder.mkdir()
        for name, text in (("rhizo.toml", fleet), ("lead.js", LEAD), ("worker.js", WORKER)):
            (folder / name).write_text(text)

    def rhizo(self, *args: str, check: bool = True) -> dict[str, Any]:
        done = subprocess.run(
            [str(RHIZO), "--json", *args],
            cwd=self.folder,
            env=os.environ | {"RHIZO_HOME": str(self.folder.with_name("home"))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        if not done.stdout or (check and done.returncode):
            raise Failure(f"{self.folder.name}: {args[0]} exited {done.returncode}: {done.stdout}{done.stderr}")
        return dict(json.loads(done.stdout))

    def up(self) -> None:
        self.pid = self.rhizo("up", "-d")["pid"]

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def adopt_orphans() -> None:
    """Keeps the services, and whatever they lose, below this process, where they can be found and told from others."""
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise Failure("cannot adopt orphans")


def reap() -> list[int]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


def status_of(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            children.setdefault(int(status_of(pid)["PPid"]), []).append(pid)
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def left_after(seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while True:
        reap()
        if not (left := descendants(os.getpid())) or time.monotonic() > deadline:
            return left
        time.sleep(0.1)


def kill_what_is_left() -> None:
    while left := left_after(0.1):
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Soak:
    def __init__(self, folder: Path) -> None:
        self.first, self.second = Node(folder / "first", FIRST), Node(folder / "second", SECOND)
        self.samples: list[Sample] = []
        self.problems: list[str] = []
        self.counts = Counter({"kills": 0})

    def join(self) -> None:
        for node in (self.first, self.second):
            node.rhizo("trust", "--yes")
        self.first.up()
        self.second.rhizo("node", "join", self.first.rhizo("node", "invite")["ticket"], "--name", "second")
        self.second.up()
        for _ in range(100):
            if any(agent["name"] == "worker@second" for agent in self.first.rhizo("ps")["agents"]):
                return
            time.sleep(0.1)
        raise Failure("the first node has not heard of the second's agent")

    def run(self, seconds: float) -> None:
        began, next_kill = time.monotonic(), float(SECONDS_PER_KILL)
        while (elapsed := time.monotonic() - began) < seconds:
            self.round(self.counts["root tasks"], kill=elapsed >= next_kill)
            if elapsed >= next_kill:
                # Uneven, so that kills meet every kind of round.
                next_kill = elapsed + SECONDS_PER_KILL * random.uniform(0.7, 1.3)
            if elapsed // SECONDS_PER_GC > self.counts["runs of gc"]:
                self.counts["pruned by gc"] += self.first.rhizo("gc", "--older-than", "1m")["pruned"]
                self.counts["runs of gc"] += 1
            time.sleep(max(0.2, began + elapsed + SECONDS_PER_ROUND - time.monotonic()))
            if {self.first.pid, self.second.pid} & set(reap()):
                raise Failure("a service ended by itself")
            # Between rounds, so that what is counted was kept and is not in use.
            self.samples.append(self.sample())

    def round(self, number: int, kill: bool) -> None:
        """One root task with three delegates, of which it cancels one. Every fifth root is cancelled itself."""
        hang = number % 5 == 4
        order = json.dumps({"number": number, "hang": hang})
        task = self.first.rhizo("run", "--detach", "--to", "lead", "--input-json", order)["task"]
        if kill or hang:
            time.sleep(random.uniform(0, 0.4))
        if kill:
            self.second.kill()
            self.second.up()
            self.counts["kills"] += 1
        if hang:
            self.first.rhizo("cancel", task)
        report = self.first.rhizo("wait", task, check=False)
        self.counts.update(["root tasks", report["outcome"]])

        right = report["outcome"] == ("cancelled" if hang else "completed")
        if right and not hang:
            # Only a kill may cut a command off, and only on the node that was killed.
            cut_off = report["result"]["replies"][1]["cut_off"] if kill else 0
            replies = [{"square": number**2, "cut_off": 0}, {"square": (number + 1) ** 2, "cut_off": cut_off}]
            right = report["result"] == {"replies": replies, "doomed": "cancelled"}
            self.counts["commands cut off by a kill"] += cut_off
        if not right:
            self.problems.append(f"task {number} is wrong: {json.dumps(report)}")

    def sample(self) -> Sample:
        pid = self.first.pid
        status = status_of(pid)
        ledger = self.first.folder.parent.glob("home/projects/first-*/ledger.db*")
        return Sample(
            memory_mb=int(status["VmRSS"].split()[0]) * 1024 / 1e6,
            descriptors=len(os.listdir(f"/proc/{pid}/fd")),
            threads=int(status["Threads"]),
            processes=len(descendants(pid)),
            ledger_mb=sum(file.stat().st_size for file in ledger) / 1e6,
        )

    def stop(self) -> None:
        for node in (self.first, self.second):
            for _ in range(50):
                if not (sessions := node.rhizo("ps")["sessions"]):
                    break
                time.sleep(0.2)
            else:
                self.problems.append(f"{node.folder.name} still has open work: {json.dumps(sessions)}")
        for node in (self.first, self.second):
            node.rhizo("down")
        self.problems += [f"process {pid} is left: {status_of(pid)['Name']}" for pid in left_after(5)]

    def judge_growth(self) -> None:
        """Leaves out the first fifth, in which caches fill."""
        fifth = len(self.samples) // 5
        if not fifth:
            raise Failure("the run was too short to compare its parts")
        early, late = (
            Sample(*map(statistics.median, zip(*part, strict=True)))
            for part in (self.samples[fifth : 2 * fifth], self.samples[-fifth:])
        )
        print("| median of the first node | second fifth | last fifth |\n|---|---|---|")
        for name, before, after in zip(Sample._fields, early, late, strict=True):
            print(f"| {name.replace('_mb', ', MB')} | {round(before, 1):g} | {round(after, 1):g} |")
        grew = {
            "memory": late.memory_mb > early.memory_mb * MEMORY_GROWTH,
            "descriptors": late.descriptors > early.descriptors + A_FEW,
            "processes": late.processes > early.processes + A_FEW,
        }
        self.problems += [f"{name} grew" for name, it_did in grew.items() if it_did]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=20, metavar="MINUTES", help="by default 20")
    seconds = parser.parse_args().minutes * 60
    if not RHIZO.is_file():
        parser.error(f"{RHIZO} is missing; run `cargo build --release`, or set RHIZO")
    # The services are detached, so only this process's clean-up stops them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    adopt_orphans()

    with tempfile.TemporaryDirectory(prefix="rhizo-soak-") as folder:
        soak = Soak(Path(folder))
        try:
            soak.join()
            soak.run(seconds)
            soak.stop()
            soak.judge_growth()
        except (Failure, subprocess.TimeoutExpired) as error:
            soak.problems.append(str(error))
        finally:
            kill_what_is_left()
        print("\n" + ", ".join(f"{name}: {count:,}" for name, count in soak.counts.items()), flush=True)
        if soak.problems:
            for log in Path(folder).glob("home/projects/*/service.log"):
                print(f"{log.parent.name}:", *log.read_text().splitlines()[-20:], sep="\n  ", file=sys.stderr)
            print(*soak.problems, sep="\n", file=sys.stderr)
    return 1 if soak.problems else 0


if __name__ == "__main__":
    sys.exit(main())
