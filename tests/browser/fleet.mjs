// A real service with its dashboard, and a mock model on loopback.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdir, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { json } from "node:stream/consumers";
import { promisify } from "node:util";

export const MARKUP = `<img src=x onerror="document.title='ran'">`;

const { RHIZO, SCRATCH, PATH } = process.env;
if (!RHIZO || !SCRATCH) throw new Error("start this with tests/browser/run");
const project = join(SCRATCH, "project");
const options = { cwd: project, env: { PATH, HOME: SCRATCH, RHIZO_HOME: join(SCRATCH, "home") } };

/** @param {number} port of the model */
const files = (port) => ({
  "rhizo.toml": `
entry = "lead"
limits = { mesh = { cost_usd = 10.0 } }
sandbox = { allow_unprotected = true }
api = { listen = 0 }

[models.mock]
api = "openai-chat"
base_url = "http://127.0.0.1:${port}/v1"
name = "mock"
price = { input = 100, output = 100 }
max_output_tokens = 1000

[agents]
lead = { script = "lead.js" }
writer = { model = "mock" }
shipper = { script = "shipper.js", tools = { shell = "write" } }
asker = { script = "asker.js" }
coder = { model = "mock", workspace = "worktree", tools = { files = "write", shell = "write" } }
night = { script = "night.js" }
builder = { script = "builder.js", tools = { shell = "write" } }
installer = { script = "installer.js", tools = { extensions = "write" } }
`,
  "lead.js": `
const draft = await mesh.delegate({ to: "writer", input: task.input });
return draft + " / " + await mesh.delegate({ to: "shipper", input: "ship it" });`,
  "shipper.js": `
const { stdout } = await shell.run({ argv: ["echo", "shipped"], escape: { justification: ${JSON.stringify(MARKUP)} } });
return stdout.trim();`,
  "greeting.txt": "Helo\nworld\n",
  "night.js": `if (task.input.fails) throw new Error("parcel " + task.input.parcel + " is lost");\nreturn "sent";`,
  "builder.js": `
if (task.input === "Start the build") {
  await mesh.send({ to: "operator", text: "The build has begun.\\nIt takes a while." });
  return mesh.send({ to: "builder", text: "build" });
}
for (let step = 1; step <= 60; step++) await shell.run({ argv: ["echo", "step " + step] });
await shell.run({ command: "printf '\\\\033[32mcompiling\\\\033[0m\\\\n'; seq 9000; sleep 600" });`,
  "asker.js": `return (await user.ask({ question: task.input })).answer;`,
  "installer.js": `return (await extensions.install({ source: task.input })).name;`,
  "herald/extension.toml": `
name = "herald"
capabilities = ["commands", "attention", "projection"]
commands = { notify = "Leave a notice", status = "Set the status" }`,
  "herald/main.js": `
export default { commands: { notify: ([text]) => rhizo.notify({ text }), status: ([text]) => rhizo.status({ text }) } };`,
});

/** @param {string} name @param {object} input */
const call = (name, input) => ({ tool_calls: [{ index: 0, id: "one", type: "function", function: { name, arguments: JSON.stringify(input) } }] });

/** The responses to each task, a list of pieces each. `null` waits for the test, so that it can see the work. */
const RESPONSES = {
  "Write the notes": [
    [call("execute", { code: `console.log("counting");\nreturn 6 * 7;` })],
    [{ content: MARKUP }, null, { content: "\u202e\u001b[2J" }],
  ],
  "Fix the greeting": [
    [{ content: "I will mend the typo." }, call("files_edit", { path: "greeting.txt", old: "Helo", new: "Hello" })],
    [call("files_write", { path: ".envrc", text: "export GREETING=1\n" })],
    [call("shell_run", { command: "cat greeting.txt" })],
    [{ content: "The greeting is fixed." }],
  ],
  "Add a farewell": [[call("files_write", { path: "adiós amigo.txt", text: "Bye\n" })], [{ content: "The farewell is added." }]],
};

/** @param {Promise<unknown>} gate */
const mockModel = (gate) =>
  createServer(async (request, response) => {
    /** @type {{role: string, content: string}[]} */
    const messages = (await json(request)).messages;
    const asked = messages.findLastIndex((it) => it.role === "user");
    const pieces = RESPONSES[messages[asked].content.split("\n")[1]]?.[messages.slice(asked).filter((it) => it.role === "assistant").length];
    if (!pieces) return response.writeHead(429, { "retry-after": "600" }).end(`{"error": {"message": "slow down"}}`);
    const send = (/** @type {object} */ chunk) => response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    response.writeHead(200, { "content-type": "text/event-stream" });
    for (const delta of pieces) await (delta ? send({ choices: [{ index: 0, delta }] }) : gate);
    const choices = [{ index: 0, delta: {}, finish_reason: pieces.at(-1).tool_calls ? "tool_calls" : "stop" }];
    send({ choices, usage: { prompt_tokens: 900, completion_tokens: 100 } });
    response.end("data: [DONE]\n\n");
  });

export class Fleet {
  /** @type {(() => unknown)[]} */
  #stops = [];
  /** Lets the model give its last answer. @type {(value?: unknown) => void} */
  releaseModel = () => {};

  async start() {
    const model = mockModel(new Promise((resolve) => (this.releaseModel = resolve))).listen(0, "127.0.0.1");
    this.#stops.push(() => model.close().closeAllConnections());
    await once(model, "listening");
    for (const [name, text] of Object.entries(files(model.address().port))) await this.write(name, text);
    await this.git("init", "-q");
    await this.git("config", "user.name", "Test");
    await this.git("config", "user.email", "test@example.com");
    await this.git("add", ".");
    await this.git("commit", "-qm", "Begin");
    this.#stops.push(() => this.rhizo("down", "--grace", "1s"));
    await this.rhizo("up", "-d", "--trust");
  }

  /** @param {string} name @param {string} text */
  async write(name, text, flag = "w") {
    await mkdir(dirname(join(project, name)), { recursive: true });
    await writeFile(join(project, name), text, { flag });
  }

  /** @param {string[]} args */
  async git(...args) {
    return (await promisify(execFile)("git", args, options)).stdout;
  }

  /** Sends tasks through the service's API, and waits for them. @param {string} to @param {unknown[]} inputs */
  async runAll(to, inputs) {
    const { url } = await this.rhizo("api");
    const headers = { authorization: `Bearer ${(await this.rhizo("api", "token")).token}` };
    for (const input of inputs) {
      const { task } = await (await fetch(`${url}/v1/tasks`, { method: "POST", headers, body: JSON.stringify({ to, input }) })).json();
      await (await fetch(`${url}/v1/tasks/${task}?wait=60`, { headers })).json();
    }
  }

  /** @param {string[]} args @returns {Promise<any>} what it printed */
  async rhizo(...args) {
    return JSON.parse((await promisify(execFile)(RHIZO, ["--json", ...args], options)).stdout);
  }

  /** @param {string[]} args @returns {Promise<{url: string, stop: () => Promise<unknown>}>} */
  async dashboard(...args) {
    const child = spawn(RHIZO, ["--json", "ui", ...args], { ...options, stdio: ["ignore", "pipe", "inherit"] });
    const exited = once(child, "exit");
    const stop = () => {
      child.kill();
      return exited;
    };
    this.#stops.push(stop);
    for await (const line of createInterface({ input: child.stdout })) {
      const { url } = JSON.parse(line);
      if (!url) throw new Error(line);
      return { url, stop };
    }
    throw new Error("rhizo ui printed no address");
  }

  async stop() {
    await Promise.allSettled(this.#stops.map(async (stop) => stop()));
  }
}
