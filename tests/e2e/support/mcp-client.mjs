// Drives `rhizo mcp serve` with the official client, and prints what it saw: `node mcp-client.mjs RHIZO`.

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command: process.argv[2], args: ["mcp", "serve", "--trust"], env: process.env }));

/**
 * @param {string} name
 * @param {Record<string, unknown>} input
 * @returns {Promise<any>}
 */
const call = (name, input) => client.callTool({ name, arguments: input });

const open = (await call("delegate", { to: "echo", input: 500, wait_ms: 1 })).structuredContent;
const seen = [
  (await client.listTools()).tools.map((tool) => tool.name),
  (await call("members", {})).structuredContent.members.length,
  (await call("delegate", { to: "echo", input: 0 })).structuredContent.result,
  open.outcome,
  (await call("wait", { task: open.task })).structuredContent.result,
  (await call("execute", { code: "1 + 1" })).content[0].text,
  (await call("delegate", { to: "nobody", input: 0 })).isError,
];
console.log(JSON.stringify(seen));
await client.close();
