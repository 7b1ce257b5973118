// Sends a task, follows its stream, puts each approval to the person at the keyboard, and prints the result.
//
// RHIZO_URL=$(rhizo api) RHIZO_TOKEN=$(rhizo api token) npx tsx release.mts 1.4.0

import { createInterface } from "node:readline/promises";
import { Readable } from "node:stream";

type Approval = { id: string; fingerprint: string; chain: string[]; wish: string; review: [string, string][] };
type Task = { task: string; result: unknown; error: { message: string } | null; approvals: Approval[] };

async function call(path: string, body?: object): Promise<Response> {
  const response = await fetch(`${process.env.RHIZO_URL}/v1/${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${process.env.RHIZO_TOKEN}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const readTask = async (path: string, body?: object) => (await (await call(path, body)).json()) as Task;

async function decide({ id, fingerprint, chain, wish, review }: Approval): Promise<void> {
  console.log(chain.at(-1), wish);
  for (const [label, line] of review) console.log(`  ${label.padEnd(8)}  ${line}`);
  const keyboard = createInterface({ input: process.stdin, output: process.stdout });
  const answer = await keyboard.question("Type y to allow it, or else say why not: ");
  keyboard.close();
  await call(`approvals/${id}`, { fingerprint, ...(answer === "y" ? { decision: "allow" } : { decision: "deny", text: answer }) });
}

const version = process.argv[2];
const { task } = await readTask("tasks", { input: version, key: `release-${version}` });
const { body } = await call(`stream?task=${task}`);
let name = "";
for await (const line of createInterface({ input: Readable.from(body ?? []) })) {
  if (line.startsWith("event: ")) name = line.slice("event: ".length);
  if (!line.startsWith("data: ")) continue;
  const data = JSON.parse(line.slice("data: ".length));
  if (name === "text") process.stdout.write(data.text);
  if (name === "event" && data.event === "approval_asked") {
    for (const approval of (await readTask(`tasks/${task}`)).approvals) await decide(approval);
  }
  if (name === "end" && data.error) throw new Error(data.error.message);
  if (name === "end") console.log(data.result);
}
