"""Prints a Markdown table of Rhizo against its peers and its targets. benches/run installs the peers and starts this.

A missed target is a result. The exit status is 1 only if a measurement could not be taken.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PEERS = Path(__file__).resolve().parent / "peers"
ROOT = PEERS.parent.parent
RELEASE = ROOT / (os.environ.get("CARGO_TARGET_DIR") or "target") / "release"

COLUMNS = ("work", "Rhizo", "peer", "ratio", "spread", "target", "result")

Figures = dict[str, float]


class Row(NamedTuple):
    """One run's figures. `score` is the number behind the ratio, or without one behind Rhizo's figure."""

    work: str
    score: float
    rhizo: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = ""


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def rhizo(name: str) -> Figures:
    return dict(json.loads(output(RELEASE / "rhizo-bench", name)))


def peer(file: str) -> Figures:
    """Runs a peer in a network that has only loopback."""
    program = "node" if file.endswith(".mjs") else sys.executable
    return dict(json.loads(output(ROOT / "tests/outside/isolated", program, PEERS / file, RELEASE)))


def show(figure: float, unit: str) -> str:
    return f"{figure:,.0f}{unit}" if figure >= 100 else f"{figure:.3g}{unit}"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def faster(work: str, ours: float, name: str, theirs: float, unit: str, least: float | None) -> Row:
    """Compares two rates or two times. Either way, a ratio above 1 is in Rhizo's favour."""
    if min(ours, theirs) <= 0:
        raise ValueError(f"{ours}{unit} against {theirs}{unit} is noise; is the machine busy?")
    ratio = ours / theirs if unit == "/s" else theirs / ours
    row = Row(work, ratio, show(ours, unit), f"{name} {show(theirs, unit)}", f"{ratio:.2f} ×")
    return row if least is None else row._replace(target=f"at least {least} ×", verdict=verdict(ratio >= least))


def under(work: str, ours: float, unit: str, limit: float) -> Row:
    return Row(work, ours, show(ours, unit), target=f"under {show(limit, unit)}", verdict=verdict(ours < limit))


def alike(work: str, full: float, few: str, empty: float, unit: str, most: float = 1.2) -> Row:
    """Compares work among much with the same among little. By default it gets a fifth for noise."""
    ratio = full / empty
    peer = f"Rhizo with {few} {show(empty, unit)}"
    return Row(work, ratio, show(full, unit), peer, f"{ratio:.2f} ×", f"at most {most} ×", verdict(ratio <= most))


def linear(work: str, ratio: float) -> Row:
    """Judges what ten times the work costs. It gets a fifth for noise."""
    return Row(work, ratio, f"{ratio:.1f} ×", target="at most 12 ×", verdict=verdict(ratio <= 12))


def round_trip() -> Iterator[Row]:
    ours = rhizo("round-trip")
    peers = {name: peer(f"{name.lower()}_round_trip.py") for name in ("AutoGen", "LangGraph", "JetStream", "DBOS")}
    peers["Restate"] = peer("restate_round_trip.mjs")
    targets = {(64, "AutoGen"): 2.5, (64, "JetStream"): 1, (1, "LangGraph"): 5}
    for in_flight in (64, 1):
        work, key = f"1 KiB task and reply, {in_flight} in flight", f"per_second_{in_flight}"
        for name, theirs in peers.items():
            yield faster(work, ours[key], name, theirs[key], "/s", targets.get((in_flight, name)))


def quic() -> Iterator[Row]:
    two, one = (rhizo(name)["per_second_64"] for name in ("quic", "round-trip"))
    yield faster("1 KiB task and reply over QUIC, 64 in flight", two, "Rhizo on one node", one, "/s", 0.5)


def fresh_pass() -> Iterator[Row]:
    ours, monty = rhizo("pass"), peer("monty_pass.py")["microseconds"]
    work, alone = "a fresh pass that returns `1+1`, processor time", "the same, alone in each turn of a model"
    yield faster(work, ours["microseconds"], "quickjs-emscripten", peer("quickjs_pass.mjs")["microseconds"], " µs", 2.5)
    yield faster(work, ours["microseconds"], "Monty", monty, " µs", 0.72)
    yield faster(alone, ours["microseconds_alone"], "Monty", monty, " µs", 0.36)


def runaway() -> Iterator[Row]:
    yield under("a script that sleeps for 2 s, beside twenty runaway ones", rhizo("runaway")["seconds"], " s", 5)


def commands() -> Iterator[Row]:
    ours = rhizo("commands")
    for files in (10_000, 100_000):
        work = f"`shell.run` of `true` among {files:,} files"
        yield alike(work, ours[f"run_ms_{files}"], "none", ours["run_ms_0"], " ms", 2)
    work = "a glob of one folder among 100,000 files"
    yield alike(work, ours["glob_ms_100000"], "10,000", ours["glob_ms_10000"], " ms", 2)


def clients() -> Iterator[Row]:
    yield under("500 waiting clients and their service", rhizo("clients")["cores"], " of a core", 0.05)


def start() -> Iterator[Row]:
    ours, theirs = rhizo("start")["run_ms"], peer("autogen_start.py")["first_reply_ms"]
    yield faster("`rhizo run` of a script agent, start to exit", ours, "AutoGen's first reply", theirs, " ms", 8)


def idle() -> Iterator[Row]:
    yield under("100,000 idle agents, peak memory", rhizo("idle")["peak_megabytes"], " MB", 200)


def waiting() -> Iterator[Row]:
    yield under("10,000 tasks waiting at once, peak memory", rhizo("waiting")["peak_megabytes"], " MB", 500)


def sleeping() -> Iterator[Row]:
    for name, kind in (("sleeping", "handlers"), ("sleeping-scripts", "scripts")):
        work = f"100,000 {kind} that sleep or wait for a signal, peak memory"
        yield under(work, rhizo(name)["peak_megabytes"], " MB", 300)


def sessions() -> Iterator[Row]:
    ours = rhizo("sessions")
    for work, key, unit in (("start and run a task", "start_ms", " ms"), ("peak memory", "peak_megabytes", " MB")):
        yield alike(f"a million idle keyed sessions, {work}", ours[f"{key}_million"], "one", ours[f"{key}_one"], unit)


def follow_ups() -> Iterator[Row]:
    ours = rhizo("follow-ups")
    yield linear(f"bytes for ten times the follow-ups; {show(ours['megabytes'], ' MB')} for 300", ours["ratio"])


def scaling() -> Iterator[Row]:
    ours = rhizo("scaling")
    for key in ("tasks", "transcript", "fan_out"):
        yield linear(f"time for ten times the {key.replace('_', '-')}", ours[key])


def history() -> Iterator[Row]:
    ours = rhizo("history")
    work = "restart and run, with 100,000 finished tasks"
    yield alike(work, ours["run_ms"], "none", ours["run_ms_without_history"], " ms")
    for work, key in (("`rhizo ps`", "ps_ms"), ("`rhizo tasks`", "tasks_ms"), ("the dashboard", "dashboard_ms")):
        yield under(f"{work}, with 100,000 finished tasks", ours[key], " ms", 200)


def sweep() -> Iterator[Row]:
    ours = rhizo("sweep")
    yield under(f"a sweep of 1,000 seeds, with {ours['faults']:,} faults", ours["seconds"], " s", 60)


def hundred_nodes() -> Iterator[Row]:
    # A violation makes rhizo-bench fail.
    ours = rhizo("hundred-nodes")
    work = f"four seeds of 100 nodes, with {ours['faults']:,} faults; {ours['completed_of_400']} of 400 tasks completed"
    yield Row(work, ours["seconds"], show(ours["seconds"], " s"), target="no violation", verdict="met")


def install() -> Iterator[Row]:
    """Builds from nothing, as `cargo install` does."""
    with tempfile.TemporaryDirectory(dir=RELEASE) as folder:
        before = os.times()
        output("cargo", "install", "--quiet", "--locked", "--path", ROOT, "--root", folder, "--target-dir", folder)
        after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        yield Row("`cargo install`, processor time", seconds, show(seconds / 60, " min"))
        yield under("the installed binary", (Path(folder) / "bin/rhizo").stat().st_size / 1e6, " MB", 50)


MEASUREMENTS: dict[str, Callable[[], Iterator[Row]]] = {
    "round-trip": round_trip,
    "quic": quic,
    "pass": fresh_pass,
    "runaway": runaway,
    "commands": commands,
    "clients": clients,
    "start": start,
    "idle": idle,
    "waiting": waiting,
    "sleeping": sleeping,
    "sessions": sessions,
    "follow-ups": follow_ups,
    "scaling": scaling,
    "history": history,
    "sweep": sweep,
    "hundred-nodes": hundred_nodes,
    "install": install,
}


def versions() -> Iterator[str]:
    for requirement in (PEERS / "requirements.txt").read_text().split():
        package = requirement.partition("==")[0]
        yield f"{package} {version(package)}"
    yield f"Python {platform.python_version()}"
    yield output("nats-server", "--version").replace(": v", " ")
    for package in ("quickjs-emscripten", "@restatedev/restate-server"):
        manifest = Path(os.environ["NODE_PATH"]) / package / "package.json"
        yield f"{package} {json.loads(manifest.read_text())['version']}"
    yield "Node " + output("node", "--version").removeprefix("v")


def print_cells(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_median(runs: Iterable[Row]) -> None:
    """Prints the middle one of a row's runs, with the lowest and the highest as its spread."""
    ordered = sorted(runs, key=lambda run: run.score)
    low, high = (run.ratio or run.rhizo for run in (ordered[0], ordered[-1]))
    spread = f"{low} to {high}" if len(ordered) > 1 else "one run"
    row = ordered[len(ordered) // 2]
    print_cells(row.work, row.rhizo, row.peer, row.ratio, spread, row.target, row.verdict)


def main() -> int:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(MEASUREMENTS)}; by default all")
    parser.add_argument("--runs", type=int, choices=(1, 3, 5), default=1, help="how often to measure each row")
    arguments = parser.parse_args()
    names = arguments.names or list(MEASUREMENTS)
    if unknown := [name for name in names if name not in MEASUREMENTS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(MEASUREMENTS)}")

    print_cells(*COLUMNS)
    print("|---" * len(COLUMNS) + "|", flush=True)
    status = 0
    for name in names:
        try:
            runs = [list(MEASUREMENTS[name]()) for _ in range(arguments.runs)]
            for row in zip(*runs, strict=True):
                print_median(row)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            print_cells(name, "", "", "", "", "", "**failed**")
            status = 1
    print(f"\nPeers: {', '.join(versions())}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
