// An MCP server over HTTP with sessions and OAuth: `node mcp-web.mjs [--oauth]`. It prints its port.
// A test steers it through files in the current folder, and what happens is appended to ./server.log.

import { createHash } from "node:crypto";
import { appendFileSync, existsSync, readFileSync, rmSync } from "node:fs";
import { createServer } from "node:http";

const sessions = new Set();
const issued = { count: 0, challenge: "" };

/** Whether the test has made this file, which then counts once. @param {string} name */
const told = (name) => existsSync(name) && (rmSync(name), true);

/** @param {string} origin @param {URL} url @param {URLSearchParams} form @returns {[number, object?, object?] | undefined} */
function oauth(origin, url, form) {
  if (url.pathname.includes("oauth-protected-resource")) return [200, { resource: `${origin}/mcp`, authorization_servers: [origin] }];
  if (url.pathname.includes("oauth-authorization-server")) {
    const endpoints = { authorization_endpoint: `${origin}/authorize`, token_endpoint: `${origin}/token`, registration_endpoint: `${origin}/register` };
    return [200, { issuer: origin, ...endpoints, response_types_supported: ["code"], code_challenge_methods_supported: ["S256"] }];
  }
  if (url.pathname === "/register") return [201, { client_id: "client", redirect_uris: [] }];
  if (url.pathname === "/authorize") {
    issued.challenge = url.searchParams.get("code_challenge") ?? "";
    return [302, {}, { location: `${url.searchParams.get("redirect_uri")}?code=once&state=${url.searchParams.get("state")}` }];
  }
  if (url.pathname !== "/token") return undefined;
  const isProven = createHash("sha256").update(form.get("code_verifier") ?? "").digest("base64url") === issued.challenge;
  const isFresh = form.get("refresh_token") === `refresh-${issued.count}` && !existsSync("revoked");
  if (!isProven && !isFresh) return [400, { error: "invalid_grant" }];
  issued.count++;
  return [200, { token_type: "Bearer", access_token: `access-${issued.count}`, refresh_token: `refresh-${issued.count}`, expires_in: 3600 }];
}

/** @param {import("node:http").IncomingMessage} request @param {string} origin @param {string} body @returns {[number, object?, object?]} */
function mcp(request, origin, body) {
  if (request.method !== "POST") return [405];
  const { id, method, params } = JSON.parse(body);
  const isCall = method === "tools/call";
  const isKnown = request.headers.authorization === `Bearer access-${issued.count}` && !existsSync("revoked") && !(isCall && told("expired"));
  if (process.argv.includes("--oauth") && !isKnown) {
    return [401, {}, { "www-authenticate": `Bearer resource_metadata="${origin}/.well-known/oauth-protected-resource"` }];
  }
  if (isCall && existsSync("status")) return [Number(readFileSync("status", "utf8"))];
  if (isCall && told("restarted")) sessions.clear();
  const reply = (/** @type {object} */ result) => ({ jsonrpc: "2.0", id, result });
  if (method === "initialize") {
    const session = `session-${Math.random()}`;
    sessions.add(session);
    const result = { protocolVersion: "2025-06-18", capabilities: { tools: {} }, serverInfo: { name: "web", version: "1" } };
    return [200, reply(result), { "mcp-session-id": session }];
  }
  if (!sessions.has(request.headers["mcp-session-id"])) {
    return [400, { jsonrpc: "2.0", id: null, error: { code: -32000, message: "Bad Request: No valid session ID provided" } }];
  }
  if (method === "tools/list") return [200, reply({ tools: [{ name: "pay", inputSchema: { type: "object" } }] })];
  if (!isCall) return [202];
  appendFileSync("server.log", `${params.name}\n`);
  return [200, reply({ content: [{ type: "text", text: "paid" }] })];
}

const server = createServer(async (request, response) => {
  const origin = `http://${request.headers.host}`;
  const url = new URL(request.url ?? "", origin);
  const body = Buffer.concat(await request.toArray()).toString();
  const answer = url.pathname === "/mcp" ? mcp(request, origin, body) : oauth(origin, url, new URL(`${origin}?${body}`).searchParams);
  const [status, json, headers] = answer ?? [404];
  response.writeHead(status, { ...(json && { "content-type": "application/json" }), ...headers }).end(json && JSON.stringify(json));
});
server.listen(0, "127.0.0.1", () => console.log(/** @type {{port: number}} */ (server.address()).port));
