// A scripted coding agent. The last line of its prompt is the body of an async function, whose result is its answer.

import { spawn } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { createInterface } from "node:readline";

/** @typedef {(method: string, params: any) => Promise<any>} Handler */

/**
 * JSON-RPC over two streams. Returns a function that sends a request, or with `false` a notification.
 * @param {NodeJS.ReadableStream} input
 * @param {NodeJS.WritableStream} output
 * @param {Handler} handle
 */
function link(input, output, handle) {
  /** @type {((message: any) => void)[]} */
  const waiting = [];
  /** @param {object} message */
  const send = (message) => output.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  createInterface({ input }).on("line", async (line) => {
    const { id, method, params, result, error } = JSON.parse(line);
    if (!method) return waiting[id](result ?? error);
    const reply = await handle(method, params).then((result) => ({ result }), (error) => ({ error }));
    if (id !== undefined) send({ id, ...reply });
  });
  return (/** @type {string} */ method, /** @type {object} */ params, answered = true) =>
    new Promise((resolve) => send({ id: answered ? waiting.push(resolve) - 1 : undefined, method, params }));
}

/** @type {any} */
const session = {};

/** @param {object} update */
const update = (update) => void ask("session/update", { sessionId: "s", update }, false);

/** @param {string} text */
const say = (text) => update({ sessionUpdate: "agent_message_chunk", content: { type: "text", text } });

/** @param {string} title */
async function permit(title) {
  update({ sessionUpdate: "tool_call", toolCallId: "t", title, kind: "execute", rawInput: { command: title } });
  const options = ["allow_always", "allow_once", "reject_once"].map((kind) => ({ kind, optionId: kind, name: kind }));
  return (await ask("session/request_permission", { sessionId: "s", toolCall: { toolCallId: "t" }, options })).outcome.optionId;
}

/**
 * @param {string} name
 * @param {object} input
 */
async function fleet(name, input) {
  const { command, args } = session.mcpServers[0];
  const server = spawn(command, args, { env: {} });
  const call = link(server.stdout, server.stdin, async () => ({}));
  await call("initialize", { protocolVersion: "2025-06-18", capabilities: {}, clientInfo: { name: "test", version: "1" } });
  void call("notifications/initialized", {}, false);
  const result = await call("tools/call", { name, arguments: input });
  return result.structuredContent ?? JSON.parse(result.content[0].text);
}

const modes = { currentModeId: "plan", availableModes: ["plan", "auto"].map((id) => ({ id, name: id })) };

/** @type {Handler} */
async function handle(method, params) {
  appendFileSync(`${process.env.HOME}/agent.log`, `${method}\n`);
  Object.assign(session, params);
  if (method === "initialize") return { protocolVersion: 1, agentCapabilities: { loadSession: process.argv.includes("--loads") } };
  if (method === "session/load") say("an old message");
  if (method !== "session/prompt") return { sessionId: "s", modes };
  const tools = { session, update, say, permit, fleet, spawn, writeFileSync };
  const body = params.prompt[0].text.split("\n").at(-1);
  const answer = await handle.constructor(...Object.keys(tools), body)(...Object.values(tools));
  say(JSON.stringify(answer ?? null));
  return { stopReason: "end_turn", usage: session.usage };
}

const ask = link(process.stdin, process.stdout, handle);
console.log("Starting up");

// It never exits by itself.
process.on("SIGTERM", () => {});
globalThis.setInterval(() => {}, 1000);
