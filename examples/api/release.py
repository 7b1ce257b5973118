"""Sends a task, puts each approval to the person at the keyboard, and prints the result.

RHIZO_URL=$(rhizo api) RHIZO_TOKEN=$(rhizo api token) python3 release.py 1.4.0
"""

import json
import os
import sys
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def call(path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {os.environ['RHIZO_TOKEN']}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    try:
        with urlopen(Request(f"{os.environ['RHIZO_URL']}/v1/{path}", data, headers)) as response:
            return dict(json.load(response))
    except HTTPError as refusal:
        sys.exit(json.load(refusal)["error"]["message"])


def decide(approval: dict[str, Any]) -> None:
    print(approval["chain"][-1], approval["wish"])
    for label, line in approval["review"]:
        print(f"  {label:8}  {line}")
    answer = input("Type y to allow it, or else say why not: ")
    decision = {"decision": "allow"} if answer == "y" else {"decision": "deny", "text": answer}
    call(f"approvals/{approval['id']}", {**decision, "fingerprint": approval["fingerprint"]})


version = sys.argv[1]
# With a key, a second run waits for the same task, and sends no other.
task = call("tasks", {"input": version, "key": f"release-{version}"})
while not task["done"]:
    for waiting in task["approvals"]:
        decide(waiting)
    task = call(f"tasks/{task['task']}?wait=60&until=approval")
if task["error"]:
    sys.exit(task["error"]["message"])
print(task["result"])
