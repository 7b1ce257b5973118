// The HTTP API, and the shapes of its answers. Times are milliseconds since the Unix epoch.

/**
 * @typedef {{code: string, message: string, cause?: Failure, may_have_run?: boolean}} Failure
 * @typedef {{input_tokens: number, output_tokens: number, cost_usd: number | null, priced_usd?: number, estimated?: boolean}} Usage
 * @typedef {{limit: string, used: number, most: number, per: string | null}} Gauge
 * @typedef {{agents: Record<string, Usage>, total: Usage, limits: Gauge[]}} Costs
 * @typedef {{name: string, description: string, template: string | null, open: number}} Agent
 * @typedef {{from: string, to: string, tasks: number, open: number}} Edge
 * @typedef {{task: string, root: string, agent: string, waits_for: string, detail: string, since: number, until: number | null}} Activity
 * @typedef {{task: string, from: string, to: string, preview: string, state: string, error: Failure | null,
 *   opened: number, ended: number | null, usage: Usage, at_work?: boolean}} Task
 * @typedef {Task & {parent: string | null, note: boolean, calls: number, restarts: number, branch: string | null,
 *   warnings?: string[]}} Row
 * @typedef {{task: string, root: string, rows: Row[], omitted: number}} Tree
 * @typedef {{open: number, completed: number, failed: number, cancelled: number, usage: Usage}} Totals
 * @typedef {{id: string, fingerprint: string, kind: string, operation: string, asked_at: number, root: string, task: string, chain: string[], wish: string,
 *   review: [string, string][], always: boolean}} Approval
 * @typedef {"allow" | "allow_for_task" | "allow_always" | "deny" | "answer"} Decision
 * @typedef {{seed: number, nodes: string[], violation: string | null,
 *   timeline: {text: string, is_fault: boolean, is_offending: boolean}[]}} Simulation
 * @typedef {{pid: number, role: string, since: number, problem: Failure | null}} Running
 * @typedef {{extension: string, text: string, at: number}} ExtensionStatus
 * @typedef {{name: string, timing: string, to: string, next: number | null, last_task: string | null, last_outcome: string | null}} Schedule
 * @typedef {{waiting: number, problem: string}} FailingHook
 * @typedef {{project: string, now: number, entry: string | null, running: Running | null, simulation: Simulation | null,
 *   agents: Agent[], sessions: Activity[], edges: Edge[], last_event: number, approvals: Approval[], limits: Gauge[],
 *   extensions: ExtensionStatus[], schedules: Schedule[], failing_hooks: FailingHook[]}} Overview
 * @typedef {{command: string, exit_code: number | null, output: string}} Command
 * @typedef {{id: string, turn: number, operation: string, summary: string, input: string, result: string | null, failed: boolean,
 *   diff: string | null, commands: Command[], task: string | null, images: {media_type: string, base64: string}[]}} ModelCall
 * @typedef {{kind: "mail", from: string, text: string} | {kind: "notice" | "log" | "result", text: string}
 *   | {kind: "words", turn: number, text: string} | {kind: "call"} & ModelCall | {kind: "command"} & Command
 *   | {kind: "failure", error: Failure}} Entry
 * @typedef {{task: string, earlier: Entry[], entries: Entry[]}} Transcript
 * @typedef {{id: number, operation: string, summary: string, model_call: string | null, output: string}} OpenCall
 * @typedef {{name: string, files: {path: string, added: number, removed: number}[], discarded: boolean,
 *   obstacle: string | null, doubt: string | null}} Branch
 * @typedef {{branches: Branch[], diff: string, truncated: boolean, fingerprint: string, runs_later: string[], warnings: string[]}} Changes
 * @typedef {{outcome: string, commit?: string, conflicts?: string[], check?: Record<string, unknown>}} Merged
 * @typedef {{operation: string, error: string | null, verdict: string, effects: boolean}} Call
 * @typedef {{status: string, error: string | null, logs: string[], calls: Call[], calls_omitted: number}} Pass
 * @typedef {{seq: number, at: number, event: string} & Record<string, unknown>} LogEvent
 */

const READ_TIMEOUT_MS = 15_000;

/** The node of a simulation that the page's address names. */
export const node = new URLSearchParams(location.search).get("node");

/** The server that made this page no longer answers. */
export class Gone extends Error {}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

const BASE = node ? `/node/${encodeURIComponent(node)}/v1/` : "/v1/";
/** The page lies under its token. */
const AUTHORIZATION = { authorization: `Bearer ${location.pathname.split("/")[1]}` };

const gone = () => Promise.reject(new Gone("The dashboard's server does not answer."));

/** @param {string} path @param {RequestInit} options @returns {Promise<any>} */
async function ask(path, options) {
  const response = await fetch(BASE + path, { ...options, headers: { ...AUTHORIZATION, "content-type": "application/json" } }).catch(gone);
  // A new server on the same port has another token.
  const text = await (response.status === 401 ? gone() : response.text().catch(gone));
  const body = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : null;
  if (!response.ok) throw new Error(body?.error?.message ?? (text || `The server answered ${response.status}.`));
  return body;
}

/** @param {string} path @param {Record<string, string | number | undefined>} [query] what is empty is left out */
function read(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value).map(([name, value]) => [name, String(value)]);
  return ask(given.length ? `${path}?${new URLSearchParams(given)}` : path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

/** @param {string} path @param {object} body */
const post = (path, body) => ask(path, { method: "POST", body: JSON.stringify(body) });

/** @param {string} task @param {string} [part] */
const of = (task, part) => `tasks/${encodeURIComponent(task)}${part ? `/${part}` : ""}`;

/** The fleet, with what waits for a person. @returns {Promise<Overview>} */
export async function overview() {
  const [fleet, { approvals }] = await Promise.all([read("overview"), read("approvals")]);
  return { ...fleet, approvals };
}

/** @param {number | undefined} since @returns {Promise<Totals>} */
export const totals = (since) => read("totals", { since });

/** @param {{state?: string, since?: number, search?: string, before?: string, limit: number}} filter @returns {Promise<Task[]>} */
export const tasks = async (filter) => (await read("tasks", filter)).tasks;

/** @param {string} [task] @returns {Promise<Costs>} */
export const cost = (task) => read(task ? of(task, "cost") : "cost");

/** @param {string} task @returns {Promise<Tree>} */
export const tree = (task) => read(of(task, "tree"));

/** @param {string} task @returns {Promise<Transcript>} */
export const transcript = (task) => read(of(task, "transcript"), { earlier: "true" });

/** @param {string} task @returns {Promise<LogEvent[]>} */
export const events = async (task) => (await read(of(task, "events"))).events;

/** @param {string} task @returns {Promise<Changes>} */
export const changes = (task) => read(of(task, "diff"));

/** @param {string} task @param {{fingerprint: string, squash: boolean, check?: string}} options @returns {Promise<Merged>} */
export const merge = (task, options) => post(of(task, "merge"), options);

/**
 * @param {string} to @param {string} json the input. It is sent as it was typed, since JavaScript would round a long number
 * @returns {Promise<Task>}
 */
export const send = (to, json) => ask("tasks", { method: "POST", body: `{"to": ${JSON.stringify(to || null)}, "input": ${json}}` });

/** @param {string} task @param {string} text @returns {Promise<{task: string, steered: boolean}>} */
export const message = (task, text) => post(of(task, "messages"), { text });

/** @param {string} task @returns {Promise<{running: boolean}>} */
export const cancel = (task) => post(of(task, "cancel"), {});

/** @param {Approval} shown @param {Decision} decision @param {string} [text] @returns {Promise<{running: boolean}>} */
export const decide = ({ id, fingerprint }, decision, text) => post(`approvals/${id}`, { decision, text, fingerprint });

/**
 * The server-sent events after an id. `EventSource` cannot send a token.
 * @param {number} after @param {AbortSignal} signal @returns {AsyncGenerator<{name: string, data: any}>}
 */
export async function* stream(after, signal) {
  const response = await fetch(`${BASE}stream?after=${after}`, { headers: AUTHORIZATION, signal });
  if (!response.ok || !response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop() ?? "";
    for (const lines of events.map((event) => event.split("\n"))) {
      const field = (/** @type {string} */ name) => lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
      const name = field("event");
      if (name) yield { name, data: JSON.parse(field("data") ?? "null") };
    }
  }
}
