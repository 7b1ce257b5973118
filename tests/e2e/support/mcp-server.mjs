// A scripted MCP server: `node mcp-server.mjs [--http] [--resources] [--2025]`, with its tools in ./tools.json.
// A tool's name picks its behaviour, and any other name echoes. What happens is appended to ./server.log.

import { spawn } from "node:child_process";
import { appendFileSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createInterface } from "node:readline";

const PAGE = 100;
let pongs = 0;
/** The id of the call that waits for a form. @type {number | undefined} */
let eliciting;

/** @type {object[]} */
const tools = JSON.parse(readFileSync("tools.json", "utf8"));

/** @param {string} line */
const note = (line) => appendFileSync("server.log", `${line}\n`);

/** @param {object} message */
const frame = (message) => JSON.stringify({ jsonrpc: "2.0", ...message });

/** @param {unknown} structuredContent */
const structured = (structuredContent) => ({ content: [], structuredContent });

/** @type {Record<string, (input: any) => object | undefined>} */
const behaviours = {
  give: (result) => result,
  hang: () => undefined,
  die: () => {
    process.stderr.write("out of cheese\n");
    process.exit(3);
  },
  grow: () => {
    tools.push({ name: "grown", inputSchema: { type: "object" } });
    console.log(frame({ method: "notifications/tools/list_changed" }));
    return structured({});
  },
  ping: ({ count }) => {
    console.log(Array.from({ length: count }, (_, n) => frame({ id: `ping ${n}`, method: "ping" })).join("\n"));
    return structured({});
  },
  pongs: () => structured({ count: pongs }),
  inspect: () => structured({ pid: process.pid, env: process.env, cwd: process.cwd(), args: process.argv.slice(2) }),
  detach: () => structured({ pid: spawn("sleep", ["600"], { detached: true, stdio: "ignore" }).pid }),
};

/** @param {{id?: number, method: string, params?: any, result?: object}} request @returns {string | undefined} */
function answer({ id, method, params, result: filled }) {
  if (!method && String(id) === "form") return frame({ id: eliciting, result: structured(filled) });
  if (!method) return void pongs++;
  note(`${method} ${params?.name ?? ""}`.trim());
  let result;
  if (method === "initialize") {
    const serverInfo = { name: "scripted", version: "1" };
    const protocolVersion = process.argv.includes("--2025") ? "2025-11-25" : params.protocolVersion;
    result = { protocolVersion, capabilities: { tools: { listChanged: true } }, serverInfo };
    if (process.argv.includes("--resources")) result = { ...result, capabilities: { tools: {}, resources: {} }, instructions: "Read the notes first." };
  } else if (method === "resources/list") {
    result = { resources: [{ uri: "notes://today", name: "today" }] };
  } else if (method === "resources/read") {
    result = { contents: [{ uri: params.uri, text: `the text of ${params.uri}` }] };
  } else if (method === "tools/call" && params.name === "elicit") {
    eliciting = id;
    return frame({ id: "form", method: "elicitation/create", params: params.arguments });
  } else if (method === "tools/list") {
    const from = Number(params?.cursor ?? 0);
    result = { tools: tools.slice(from, from + PAGE), nextCursor: from + PAGE < tools.length ? String(from + PAGE) : undefined };
  } else if (method === "tools/call") {
    const echo = () => structured({ tool: params.name, input: params.arguments });
    result = (Object.hasOwn(behaviours, params.name) ? behaviours[params.name] : echo)(params.arguments);
  } else if (id !== undefined) {
    return frame({ id, error: { code: -32601, message: "no such method" } });
  }
  return result && frame({ id, result });
}

if (process.argv.includes("--http")) {
  const server = createServer(async (request, response) => {
    if (request.headers.authorization !== "Bearer open-sesame") return void response.writeHead(401).end();
    if (request.method !== "POST") return void response.writeHead(405).end();
    const reply = answer(JSON.parse(Buffer.concat(await request.toArray()).toString()));
    if (!reply) return void response.writeHead(202).end();
    response.writeHead(200, { "content-type": "text/event-stream" }).end(`data: ${reply}\n\n`);
  });
  server.listen(0, "127.0.0.1", () => console.log(/** @type {{port: number}} */ (server.address()).port));
  process.stdin.resume().on("end", () => process.exit());
} else {
  console.log("Starting up; this line is not JSON.");
  for await (const line of createInterface({ input: process.stdin })) {
    const reply = answer(JSON.parse(line));
    if (reply) console.log(reply);
  }
}
