// Round trips of a 1 KiB call between two Restate services, on a one-node server that syncs its log.
// The server looks for a newer release as it starts, so it is run where there is only loopback.
import { spawn } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:http2";
import { createRequire } from "node:module";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

// The SDK expects Node 22.
Promise.withResolvers ??= () => {
  const made = {};
  made.promise = new Promise((resolve, reject) => Object.assign(made, { resolve, reject }));
  return made;
};

const require = createRequire(import.meta.url);
const restate = require("@restatedev/restate-sdk");
const binary = require.resolve(`@restatedev/restate-server-linux-${process.arch}/bin/restate-server`);
const [fabric, admin, ingress, services] = [25122, 29070, 28080, 29080].map((port) => `127.0.0.1:${port}`);

const echo = restate.service({ name: "echo", handlers: { echo: async (_, input) => input } });
/** @param {any} context @param {number} count */
const send = async (context, count) => {
  const lane = context.rand.uuidv4();
  for (let i = 0; i < count; i++) {
    const text = `${lane}.${i}`.padEnd(1024, "x");
    if ((await context.serviceClient(echo).echo(text)) !== text) throw new restate.TerminalError("wrong reply");
  }
  return count;
};
const sender = restate.service({ name: "sender", handlers: { send } });
const handler = restate.createEndpointHandler({ services: [echo, sender], logger: () => {} });
createServer(handler).listen(Number(services.split(":")[1]), "127.0.0.1");

const folder = mkdtempSync(join(process.argv[2], "restate"));
const env = {
  RESTATE_BASE_DIR: folder,
  RESTATE_DISABLE_TELEMETRY: "true",
  RESTATE_LOG_FILTER: "error",
  RESTATE_DEFAULT_NUM_PARTITIONS: "1",
  RESTATE_LISTEN_MODE: "tcp",
  RESTATE_BIND_IP: "127.0.0.1",
  RESTATE_BIND_ADDRESS: fabric,
  RESTATE_ADVERTISED_ADDRESS: `http://${fabric}`,
  RESTATE_ADMIN__BIND_ADDRESS: admin,
  RESTATE_INGRESS__BIND_ADDRESS: ingress,
};
const server = spawn(binary, [], { env, stdio: ["ignore", "ignore", "inherit"] });

/** @param {string} url @param {unknown} body */
async function post(url, body) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @param {number} inFlight @param {number} each */
async function rate(inFlight, each) {
  const began = performance.now();
  await Promise.all(Array.from({ length: inFlight }, () => post(`http://${ingress}/sender/send`, each)));
  return (inFlight * each * 1000) / (performance.now() - began);
}

/** @param {number} inFlight @param {number} each */
async function median(inFlight, each) {
  const rates = [await rate(inFlight, each), await rate(inFlight, each), await rate(inFlight, each)];
  return Math.round(rates.sort((a, b) => a - b)[1]);
}

try {
  for (let tries = 0; ; tries++) {
    try {
      await post(`http://${admin}/deployments`, { uri: `http://${services}` });
      await rate(8, 50);
      break;
    } catch (error) {
      if (tries === 60) throw error;
      await sleep(500);
    }
  }
  console.log(JSON.stringify({ per_second_64: await median(64, 60), per_second_1: await median(1, 400) }));
} finally {
  server.kill("SIGKILL");
  rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
}
process.exit(0);
