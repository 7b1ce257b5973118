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
installer = { script = "installer.js", tools = { extensions = "write" } }
`,
  "lead.js": `
const draft = await mesh.delegate({ to: "writer", input: task.input });
return draft + " / " + await mesh.delegate({ to: "shipper", input: "ship it" });`,
  "shipper.js": `
const { stdout } = await shell.run({ argv: ["echo", "shipped"], escape: { justification: ${JSON.stringify(MARKUP)} } });
return stdout.trim();`,
  "asker.js": `return (await user.ask({ question: task.input })).answer;`,
  "installer.js": `return (await extensions.install({ source: task.input })).name;`,
  "herald/extension.toml": `
name = "herald"
capabilities = ["commands", "attention", "projection"]
commands = { notify = "Leave a notice", status = "Set the status" }`,
  "herald/main.js": `
export default { commands: { notify: ([text]) => rhizo.notify({ text }), status: ([text]) => rhizo.status({ text }) } };`,
});

/** Runs code first. Its last answer waits for `gate`, so that a test can see it at work. @param {Promise<unknown>} gate */
const mockModel = (gate) =>
  createServer(async (request, response) => {
    const isFirst = !(await json(request)).messages.some((/** @type {{role: string}} */ it) => it.role === "tool");
    if (!isFirst) await gate;
    const call = { name: "execute", arguments: JSON.stringify({ code: `console.log("counting");\nreturn 6 * 7;` }) };
    const delta = isFirst ? { tool_calls: [{ index: 0, id: "one", type: "function", function: call }] } : { content: `${MARKUP}\u202e\u001b[2J` };
    const choices = [{ index: 0, delta, finish_reason: isFirst ? "tool_calls" : "stop" }];
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.end(`data: ${JSON.stringify({ choices, usage: { prompt_tokens: 900, completion_tokens: 100 } })}\n\ndata: [DONE]\n\n`);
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
    this.#stops.push(() => this.rhizo("down", "--grace", "1s"));
    await this.rhizo("up", "-d", "--trust");
  }

  /** @param {string} name @param {string} text */
  async write(name, text, flag = "w") {
    await mkdir(dirname(join(project, name)), { recursive: true });
    await writeFile(join(project, name), text, { flag });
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
