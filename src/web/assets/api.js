// The server's routes, and the shapes of their answers. Times are milliseconds since the Unix epoch.

/**
 * @typedef {{code: string, message: string, cause?: Failure, may_have_run?: boolean}} Failure
 * @typedef {{input_tokens: number, output_tokens: number, cost_usd: number | null, estimated?: boolean}} Usage
 * @typedef {{limit: string, used: number, most: number, per: string | null}} Gauge
 * @typedef {{agents: Record<string, Usage>, total: Usage, limits: Gauge[]}} Costs
 * @typedef {{name: string, description: string, template: string | null, open: number}} Agent
 * @typedef {{from: string, to: string, tasks: number, open: number}} Edge
 * @typedef {{task: string, root: string, agent: string, waits_for: string, detail: string, since: number, until: number | null}} Activity
 * @typedef {{task: string, from: string, to: string, preview: string, state: string, error: Failure | null,
 *   opened: number, ended: number | null, usage: Usage}} Task
 * @typedef {Task & {parent: string | null, note: boolean, calls: number, restarts: number, branch: string | null}} Row
 * @typedef {{task: string, root: string, rows: Row[], omitted: number, costs: Costs}} Tree
 * @typedef {{id: string, kind: string, asked_at: number, root: string, task: string, chain: string[], wish: string,
 *   review: [string, string][], always: boolean}} Approval
 * @typedef {"allow" | "allow_for_task" | "allow_always" | "deny" | {answer: string}} Decision
 * @typedef {{seed: number, nodes: string[], violation: string | null, timeline: string}} Simulation
 * @typedef {{pid: number, role: string, since: number, problem: Failure | null}} Running
 * @typedef {{extension: string, text: string, at: number}} ExtensionStatus
 * @typedef {{project: string, now: number, entry: string | null, running: Running | null, simulation: Simulation | null,
 *   agents: Agent[], sessions: Activity[], edges: Edge[], tasks: Task[], approvals: Approval[], limits: Gauge[],
 *   extensions: ExtensionStatus[]}} Overview
 * @typedef {{id: string, name: string, arguments: string}} ToolCall
 * @typedef {{role: "tool", call: string, text: string, failed: boolean,
 *   images?: {media_type: string, base64: string}[]}} ToolResult
 * @typedef {{role: "user", text: string} | {role: "assistant", text: string, calls: ToolCall[]} | ToolResult} Message
 * @typedef {{operation: string, error: string | null, verdict: string, effects: boolean}} Call
 * @typedef {{status: string, error: string | null, logs: string[], calls: Call[], calls_omitted: number}} Pass
 * @typedef {{command: string, exit_code: number, stdout: string, stderr: string}} Output
 * @typedef {{seq: number, at: number, event: string} & Record<string, unknown>} LogEvent
 * @typedef {{input: unknown, result: unknown, transcript: Message[], events: LogEvent[]}} Session
 */

export const TASKS_IN_A_PAGE = 50;
const READ_TIMEOUT_MS = 15_000;

/** The node of a simulation that the page's address names. */
export const node = new URLSearchParams(location.search).get("node");

/** The server that made this page no longer answers. */
export class Gone extends Error {}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {string} path @param {RequestInit} options @returns {Promise<any>} */
async function ask(path, options) {
  const gone = () => Promise.reject(new Gone("The dashboard's server does not answer."));
  const response = await fetch(`api/${path}`, options).catch(gone);
  // A new server on the same port has another token.
  const text = await (response.status === 401 ? gone() : response.text().catch(gone));
  const body = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : null;
  if (!response.ok) throw new Error(body?.error?.message ?? (text || `The server answered ${response.status}.`));
  return body;
}

/** @param {string} path @param {Record<string, string>} [query] */
function read(path, query) {
  const search = new URLSearchParams({ ...query, ...(node ? { node } : {}) }).toString();
  return ask(search ? `${path}?${search}` : path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

/** @param {string} path @param {unknown} body */
const post = (path, body) =>
  ask(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

/** @param {string} [before] @returns {Promise<Overview>} */
export const overview = (before) => read("overview", before ? { before } : {});

/** @returns {Promise<Costs>} */
export const spend = () => read("spend");

/** @param {string} task @returns {Promise<Tree>} */
export const tree = (task) => read(`tasks/${encodeURIComponent(task)}`);

/** @param {string} task @returns {Promise<Session>} */
export const session = (task) => read(`tasks/${encodeURIComponent(task)}/session`);

/** @param {string} to @param {unknown} input @returns {Promise<{task: string}>} */
export const send = (to, input) => post("tasks", { to: to || null, input });

/** @param {string} task @returns {Promise<{running: boolean}>} */
export const cancel = (task) => post(`tasks/${task}/cancel`, null);

/** @param {string} id @param {Decision} decision @returns {Promise<{running: boolean}>} */
export const decide = (id, decision) => post(`approvals/${id}`, decision);
