"""Made state.tar.gz with the first release. It is kept as the record of what that holds; see docs/testing.md.

Usage: make.py RHIZO E2E ARCHIVE

RHIZO is the release's binary, and E2E is the binary of tests/e2e, built on the same release.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

# The state holds absolute paths. tests/e2e/released.rs knows this one, and replaces it.
TOP = Path("/tmp/rhizo-format-1")

# Open tasks must outlast every later release.
LIMITS = '[limits]\ntimeout = "876000h"\n'

GATE = """
while (!(await files.list()).entries.some((entry) => entry.name === "open")) await sleep(50);
return `passed ${task.input}`;
"""

# `files.edit` is not replay-safe, and these edits leave a second line if they are made twice.
LEAD = """
const race = await Promise.race([sleep(5000).then(() => "timer"), files.list().then(() => "call")]);
await sleep(10);
const drawn = `${Math.random()} ${Date.now()} ${race}`;
await files.edit({ path: "pass.log", old: "end", new: `${drawn}\\nend` });
const doubled = await mesh.delegate({ to: "double", input: 21 });
const gate = await mesh.delegate({ to: "gate", input: "lead" });
await files.edit({ path: "pass.log", old: "end", new: "after\\nend" });
return { drawn, doubled, gate };
"""

ASKER = """
await files.edit({ path: "asker.log", old: "end", new: "asked\\nend" });
return (await user.ask({ question: "Which colour?" })).answer;
"""

DRAFTER = """
await files.edit({ path: "draft.txt", old: "end", new: "before\\nend" });
await files.write({ path: "new.txt", text: "untracked\\n" });
const gate = await mesh.delegate({ to: "gate", input: "drafter" });
await files.edit({ path: "draft.txt", old: "end", new: "after\\nend" });
return gate;
"""

EXECUTED = """
await files.edit({ path: "execute.log", old: "end", new: "before\\nend" });
return await mesh.delegate({ to: "gate", input: "execute" });
"""

BUILDER = """
await files.edit({ path: "built.log", old: "end", new: `${task.input}\\nend` });
if (task.input === "begun") await mesh.delegate({ to: "gate", input: "builder" });
return `${task.input} for ${task.from}`;
"""

FLEET = """
[agents]
double = { script = "double.js" }
thrower = { script = "thrower.js" }
gate = { script = "gate.js", concurrency = 8 }
narrow = { script = "gate.js", concurrency = 1 }
lead = { script = "lead.js", tools = { files = "write" } }
asker = { script = "asker.js", tools = { files = "write" } }
escaper = { script = "escaper.js", tools = { shell = "write" } }
drafter = { script = "drafter.js", workspace = "worktree", tools = { files = "write" } }
talker = { model = "scripted", tools = { files = "write" } }
coder = { model = "scripted", workspace = "worktree", tools = { files = "write" } }
"""

SERVER_FLEET = """
[node]
name = "server"
listen = "127.0.0.1:0"

[agents]
builder = { script = "builder.js", remote = true, tools = { files = "write" } }
gate = { script = "gate.js" }
"""

LAPTOP_FLEET = '[agents]\necho = { script = "echo.js", remote = true }\n'

MANIFEST = """
name = "tally"
description = "Counts"
capabilities = ["state", "timers", "commands", "projection", "attention"]

[commands]
add = "Add to the total"
arm = "Set the timer"
show = "Print the state"
"""

EXTENSION = """
const get = (key) => rhizo.state.get({ key });
export default {
  commands: {
    async add([amount]) {
      const total = ((await get("total")) ?? 0) + Number(amount);
      await rhizo.state.set({ key: "total", value: total });
      await rhizo.status({ text: `total ${total}` });
      return total;
    },
    async arm() {
      await rhizo.notify({ text: "The timer is set." });
      await rhizo.timers.set({ name: "bell", after_ms: 2000, data: { rings: 3 } });
    },
    show: async () => ({ total: await get("total"), fired: await get("fired") }),
  },
  async timer(timer) {
    await rhizo.state.set({ key: "fired", value: [...((await get("fired")) ?? []), timer] });
  },
};
"""

Calls = list[tuple[str, dict[str, str]]]

# The model's responses, in the order in which they are asked for.
RESPONSES: list[str | Calls] = [
    [("files_read", {"path": "word.txt"})],
    "The word is heron.",
    [("files_write", {"path": "fix.txt", "text": "one\n"})],
    "Fixed.",
    [
        ("files_edit", {"path": "direct.log", "old": "end", "new": "before\nend"}),
        ("mesh_delegate", {"to": "gate", "input": "direct"}),
        ("execute", {"code": EXECUTED}),
    ],
]


class Model(BaseHTTPRequestHandler):
    """Speaks `openai-chat`. Each response uses 100 tokens and writes 10."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        response = RESPONSES.pop(0)
        if isinstance(response, str):
            choice = {"index": 0, "delta": {"content": response}, "finish_reason": "stop"}
        else:
            calls = [
                {"index": index, "id": f"c{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
                for index, (name, arguments) in enumerate(response)
            ]
            choice = {"index": 0, "delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}
        chunk = {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


def wait_until(done: Callable[[], bool]) -> None:
    limit = time.monotonic() + 60
    while not done():
        if time.monotonic() > limit:
            raise TimeoutError("it never happened")
        time.sleep(0.02)


@contextmanager
def killed_at_end(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Project:
    """A project with a home of its own, laid out as in tests/e2e/support."""

    def __init__(self, binary: Path, name: str, files: dict[str, str]) -> None:
        self.binary = binary
        self.root = TOP / name / "project"
        self.home = TOP / name / "user" / "rhizo"
        self.home.mkdir(parents=True)
        self.env = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(self.home.parent),
            "RHIZO_HOME": str(self.home),
            "RHIZO_LOCAL_SERVERS": "",
        }
        self.write(files)

    def write(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.lstrip())

    def git(self, *args: str) -> None:
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *author, *args], cwd=self.root, env=self.env, check=True)

    def spawn(self, *args: str) -> subprocess.Popen[bytes]:
        command = [str(self.binary), "--json", *args]
        return subprocess.Popen(command, cwd=self.root, env=self.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)

    def rhizo(self, *args: str, status: int = 0) -> dict[str, Any]:
        with killed_at_end(self.spawn(*args)) as process:
            output, _ = process.communicate(timeout=60)
        if process.returncode != status:
            raise RuntimeError(f"{args} exited {process.returncode}: {output.decode()}")
        report: dict[str, Any] = json.loads(output)
        return report

    def detach(self, key: str, agent: str, text: str) -> None:
        self.rhizo("run", "--detach", "--id", key, "--to", agent, text)

    def wait_for_sessions(self, agent: str, count: int) -> None:
        wait_until(lambda: sum(it["agent"] == agent for it in self.rhizo("ps")["sessions"]) == count)

    @contextmanager
    def service(self) -> Iterator[None]:
        """Runs the service, and ends it with `kill -9`."""
        with killed_at_end(self.spawn("up")):
            wait_until(lambda: bool(self.rhizo("ps")["running"]))
            yield


def make_solo(binary: Path, model_port: int) -> None:
    files = {
        "rhizo.toml": LIMITS + FLEET,
        "double.js": "return 2 * task.input;",
        "thrower.js": 'throw new Error("out of tea");',
        "gate.js": GATE,
        "lead.js": LEAD,
        "asker.js": ASKER,
        "escaper.js": 'return shell.run({ argv: ["echo", task.input], escape: { justification: "to be heard" } });',
        "drafter.js": DRAFTER,
        "tally/extension.toml": MANIFEST,
        "tally/main.js": EXTENSION,
        "word.txt": "heron\n",
        "draft.txt": "end\n",
        ".gitignore": "*.log\n",
    }
    solo = Project(binary, "solo", files)
    solo.write({f"{name}.log": "end\n" for name in ["pass", "asker", "direct", "execute"]})
    solo.git("init", "--quiet", "--template=", "--initial-branch=main")
    solo.git("add", ".")
    solo.git("commit", "--quiet", "--message=Begin")
    # The user's own settings need no trust, so a test can change the port and leave the pins as they are.
    (solo.home / "config.toml").write_text(
        '[models.scripted]\napi = "openai-chat"\nname = "scripted"\nprice = { input = 2, output = 10 }\n'
        f'base_url = "http://127.0.0.1:{model_port}/v1"\n'
    )
    solo.rhizo("trust", "--yes")
    solo.rhizo("rules", "add", "echo", "allowed")
    solo.rhizo("extension", "add", "tally")
    solo.rhizo("extension", "enable", "tally", "--yes")
    solo.rhizo("extension", "run", "tally", "add", "7")

    solo.rhizo("run", "--id", "completed", "--to", "double", "--input-json", "4")
    solo.rhizo("run", "--id", "failed", "--to", "thrower", "go", status=1)
    solo.rhizo("run", "--id", "talk", "--to", "talker", "What is the word?")
    solo.rhizo("run", "--id", "fix", "--to", "coder", "Fix it")
    with killed_at_end(solo.spawn("run", "--id", "paused", "--to", "gate", "paused")) as paused:
        solo.wait_for_sessions("gate", 1)
        paused.send_signal(signal.SIGINT)
        paused.wait(timeout=60)

    # One kill cuts off all of the open work, since any later start would take some of it up.
    with solo.service():
        solo.detach("cancelled", "gate", "cancelled")
        solo.rhizo("cancel", "cancelled")
        solo.detach("running", "narrow", "running")
        solo.detach("queued", "narrow", "queued")
        solo.detach("pass", "lead", "go")
        solo.detach("question", "asker", "go")
        solo.detach("calls", "talker", "Make three calls")
        solo.detach("draft", "drafter", "go")
        solo.wait_for_sessions("gate", 5)
        wait_until(lambda: len(solo.rhizo("approvals")["approvals"]) == 1)
        solo.rhizo("extension", "run", "tally", "arm")


def make_mesh(binary: Path) -> None:
    files = {"rhizo.toml": LIMITS + SERVER_FLEET, "builder.js": BUILDER, "gate.js": GATE, "built.log": "end\n"}
    server = Project(binary, "server", files)
    laptop = Project(binary, "laptop", {"rhizo.toml": LIMITS + LAPTOP_FLEET, "echo.js": "return task.from;"})
    server.rhizo("trust", "--yes")
    laptop.rhizo("trust", "--yes")
    with server.service():
        laptop.rhizo("node", "join", server.rhizo("node", "invite")["ticket"], "--name", "laptop")
        laptop.rhizo("run", "--id", "finished", "--to", "builder", "finished")
        with laptop.service():
            laptop.detach("begun", "builder", "begun")
            server.wait_for_sessions("gate", 1)
            wait_until(lambda: all(node["backlog"] == 0 for node in laptop.rhizo("node", "list")["nodes"]))
    # The server is down, so this task stays in the laptop's outbox.
    with laptop.service():
        laptop.detach("unsent", "builder", "unsent")


def make_embedded(e2e: Path) -> None:
    folder = TOP / "embedded"
    folder.mkdir()
    env = {"RHIZO_TEST_FIXTURE": str(folder), "RHIZO_HOME": str(TOP / "unused")}
    command = [str(e2e), "--ignored", "--exact", "released::handlers::first_run"]
    with killed_at_end(subprocess.Popen(command, env=env)):
        wait_until(folder.with_suffix(".ready").exists)


def as_archived(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out the compiled engine, and who owned the files."""
    if member.name.endswith("/user/rhizo/cache"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    binary, e2e, archive = (Path(argument).resolve() for argument in sys.argv[1:])
    if archive.exists():
        sys.exit(f"{archive} exists, and a fixture is never made again")
    os.umask(0o022)
    TOP.mkdir()
    try:
        model = HTTPServer(("127.0.0.1", 0), Model)
        threading.Thread(target=model.serve_forever, daemon=True).start()
        make_solo(binary, model.server_port)
        make_mesh(binary)
        make_embedded(e2e)
        with tarfile.open(archive, "x:gz", format=tarfile.GNU_FORMAT) as tar:
            for name in ["solo", "server", "laptop", "embedded"]:
                tar.add(TOP / name, name, filter=as_archived)
    finally:
        shutil.rmtree(TOP)


if __name__ == "__main__":
    main()
