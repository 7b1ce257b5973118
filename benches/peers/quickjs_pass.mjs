// quickjs-emscripten's processor time for a fresh sandbox that evaluates 1+1 in an async function, as a pass does.
import { createRequire } from "node:module";

// Unlike `import`, `require` looks in NODE_PATH, where benches/run installs it.
const require = createRequire(import.meta.url);
const engine = await require("quickjs-emscripten").getQuickJS();

const SANDBOXES = 100;
const SAMPLES = 11;

/** @returns {number} the mean of so many sandboxes, in microseconds of all of this process's threads */
function sample() {
  const before = process.cpuUsage();
  for (let left = SANDBOXES; left > 0; left--) {
    const runtime = engine.newRuntime();
    const sandbox = runtime.newContext();
    const promise = sandbox.unwrapResult(sandbox.evalCode("(async () => 1+1)()"));
    runtime.executePendingJobs();
    for (const held of [promise, sandbox, runtime]) held.dispose();
  }
  const spent = process.cpuUsage(before);
  return (spent.user + spent.system) / SANDBOXES;
}

/** @type {number[]} without the first, which warms up */
const samples = Array.from({ length: SAMPLES + 1 }, sample).slice(1);
samples.sort((left, right) => left - right);
console.log(JSON.stringify({ microseconds: Math.round(Number(samples[(SAMPLES - 1) / 2])) }));
