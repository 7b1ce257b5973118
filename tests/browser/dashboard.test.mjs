// The dashboard as a person uses it. The tests share one fleet, and run in order.

import assert from "node:assert/strict";
import { writeFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { after, afterEach, before, beforeEach, describe, test } from "node:test";
import { fileURLToPath } from "node:url";

import { Fleet, MARKUP } from "./fleet.mjs";

// Unlike `import`, this looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");

const FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
const SCENARIO = fileURLToPath(new URL("../../simulations/scenarios/refund-naive.toml", import.meta.url));

describe("the dashboard", { timeout: 600_000 }, () => {
  const fleet = new Fleet();
  /** @type {import("playwright-core").Browser} */
  let browser;
  /** @type {import("playwright-core").Page} */
  let page;
  /** @type {string} */
  let url;
  /** Console errors, and requests that leave the page's own server. @type {string[]} */
  let complaints;

  const region = (/** @type {string} */ name) => page.getByRole("region", { name, exact: true });
  const button = (/** @type {string} */ name) => page.getByRole("button", { name, exact: true });
  const tab = (/** @type {string} */ name) => page.getByRole("navigation").getByRole("link", { name });
  const row = (/** @type {string} */ agent) => region("Timeline").getByRole("link", { name: new RegExp(`^${agent}`) });
  const card = (/** @type {string} */ text) => page.getByRole("article").filter({ hasText: text });
  /** @param {import("playwright-core").Locator} place @param {string | RegExp} text */
  const shows = (place, text) => place.filter({ hasText: text }).first().waitFor();
  const ask = async (/** @type {string} */ question) => start("asker", question);
  const start = async (/** @type {string} */ to, /** @type {string} */ text) => (await fleet.rhizo("run", "-d", "--to", to, text)).task;
  /** With SCREENSHOTS set to a folder, it keeps a picture of the page. @param {string} name */
  async function picture(name) {
    if (!process.env.SCREENSHOTS) return;
    await page.evaluate("scrollTo(0, 0)");
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
  }

  /** @param {string} address */
  async function open(address, route = "") {
    page.on("request", (request) => request.url().startsWith(`${new URL(address).origin}/`) || complaints.push(`a request for ${request.url()}`));
    await page.goto(address + route);
  }

  before(async () => {
    await fleet.start();
    ({ url } = await fleet.dashboard("--trust"));
    browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: FLAGS });
  });
  after(() => Promise.all([browser?.close(), fleet.stop()]));

  beforeEach(async () => {
    complaints = [];
    page = await browser.newPage();
    page.setDefaultTimeout(60_000);
    page.on("console", (message) => message.type() === "error" && complaints.push(message.text()));
    page.on("pageerror", (error) => complaints.push(String(error)));
  });
  afterEach(async () => {
    await page.close();
    assert.deepEqual(complaints, []);
  });

  test("sends a task, follows it live, approves its command and shows its result as text", async () => {
    await open(url);
    await shows(page.getByRole("banner"), "Service up");
    await shows(region("Tasks"), "No task yet");
    await page.getByRole("textbox", { name: "Task" }).fill("Write the notes");
    await button("Send").click();

    await row("writer").click();
    await shows(region("Transcript"), "return 6 * 7;");
    await shows(region("Transcript"), MARKUP);
    await shows(region("Waits for"), "its model");
    await page.getByText(/^\d+ events$/).click();
    await region("Transcript").getByText("Write the notes").selectText();
    fleet.releaseModel();
    await shows(row("writer"), "completed");
    await shows(row("shipper"), "needs you");
    assert.equal(await page.evaluate("getSelection().toString()"), "Write the notes");
    assert.ok(await page.getByText(/task_ended/).isVisible(), "the events stay unfolded");

    await page.getByRole("link", { name: "Review in the inbox" }).click();
    await shows(card("echo shipped"), MARKUP);
    assert.equal(await page.locator("img").count(), 0);
    await picture("inbox");
    await button("Approve").click();
    await shows(card("echo shipped"), "Approved.");

    await tab("Overview").click();
    await shows(region("Agents").getByRole("option"), "shipper");
    await shows(region("Tasks").getByRole("row"), /completed.*Write the notes.*\$0\.20/);
    await page.getByRole("link", { name: "Write the notes" }).click();
    assert.equal(await region("Result").locator("pre").textContent(), `${MARKUP}\\u{202e}\\u{1b}[2J / shipped`);
    assert.equal(await page.locator("img").count(), 0);
    await row("shipper").click();
    await shows(region("Transcript"), /echo shipped.*exit 0.*shipped/);

    await tab("Spend").click();
    await shows(region("By agent").getByRole("row"), /writer.*1,800.*200.*\$0\.20/);
    await shows(region("Limits"), "$0.20 of $10.00");
    await picture("spend");
  });

  test("reviews a change, follows it up and merges only the diff that is shown", async () => {
    await open(url, `#/task/${await start("coder", "Fix the greeting")}`);
    await shows(region("Transcript"), "The greeting is fixed.");
    await shows(region("Transcript").locator("ins"), "+Hello");
    await shows(region("Transcript"), /cat greeting.txt.*exit 0/);
    await shows(region("Changes").locator("summary").first(), /\.envrc.*runs unasked/);
    await shows(region("Changes").locator("del"), "-Helo");
    await page.getByRole("textbox", { name: "Message" }).fill("Add a farewell");
    await picture("task");
    await button("Follow up").click();
    await shows(region("Transcript"), /Earlier in this conversation.*The farewell is added/s);
    await shows(region("Changes").locator("summary"), "adiós amigo.txt");

    await button("Merge").click();
    await shows(page.getByRole("dialog"), "runs unasked: .envrc");
    await picture("merge");
    const { folder } = await fleet.rhizo("diff", page.url().split("/").at(-1));
    await writeFile(`${folder}/greeting.txt`, "Hello\nthere\n");
    await button("Yes, merge it").click();
    await shows(region("Changes"), /review it again.*\+there/s);
    assert.match(complaints.splice(0).join(), /409/);
    await button("Merge").click();
    await page.getByRole("textbox", { name: "Check" }).fill("grep there greeting.txt");
    await button("Yes, merge it").click();
    await shows(region("Changes"), /Merged\. HEAD is now.*No change is left/);
    assert.equal(await fleet.git("show", "HEAD:greeting.txt", "HEAD:adiós amigo.txt"), "Hello\nthere\nBye\n");
  });

  test("finds the eight failures among 120 tasks, and keeps its place in the list", async () => {
    await fleet.runAll("night", Array.from({ length: 120 }, (_, parcel) => ({ parcel, fails: parcel % 15 === 3 })));
    const rows = region("Tasks").locator("tbody tr");
    await open(url);
    await shows(page.getByRole("link", { name: /^Cost/ }), "$0.80");
    await page.getByRole("link", { name: /^Failed 8 of 123 tasks/ }).click();
    await shows(rows, "parcel 3 is lost");
    assert.equal(await rows.count(), 8);
    await picture("tasks");
    await page.getByRole("searchbox").fill("LOST parcel 108");
    await shows(region("Tasks"), "1 found");
    await page.getByRole("searchbox").fill("");
    await page.getByRole("link", { name: "all 123" }).click();
    await button("Show more").click();
    await rows.nth(99).getByRole("link").scrollIntoViewIfNeeded();
    const place = await page.evaluate("scrollY");
    await rows.nth(99).getByRole("link").click();
    await region("Transcript").waitFor();
    await page.goBack();
    await rows.nth(99).waitFor();
    assert.ok(place > 1000 && (await page.evaluate("scrollY")) === place);
  });

  test("keeps a typed task across views, refuses a blank one, and sends a long number exactly", async () => {
    const typed = `{"id": 1234567890123456789}`;
    await open(url);
    await page.getByRole("textbox", { name: "Task" }).fill("   ");
    await button("Send").click();
    await shows(page.getByRole("alert"), "the task is empty");
    assert.match(complaints.splice(0).join(), /400/);
    await page.getByRole("textbox", { name: "Task" }).fill(typed);
    await page.getByLabel("JSON").check();
    await region("Send a task").getByRole("combobox").selectOption("night");
    await tab("Spend").click();
    await region("By agent").waitFor();
    await tab("Overview").click();
    assert.equal(await page.getByRole("textbox", { name: "Task" }).inputValue(), typed);
    await button("Send").click();
    await shows(region("Session of night"), `"id": 1234567890123456789`);
  });

  test("shows a note's sixty commands folded, its output live, and cancels it after its root has ended", async () => {
    await open(url, `#/task/${await start("builder", "Start the build")}`);
    await shows(page.locator(".heading"), "completed, still at work");
    await shows(page.locator(".notice"), "builder has left a note");
    await region("Timeline").getByRole("link", { name: /^builder \(note\)/ }).click();
    await shows(region("Transcript").locator(".running pre"), /^compiling\n1\n.*the middle is cut.*9000\n$/s);
    assert.ok((await page.evaluate("document.body.scrollHeight")) < 2000);
    await picture("commands");
    await page.locator(".steps").evaluate((steps) => steps.scrollTo(0, 0));
    await button("Jump to the latest").click();
    await button("Jump to the latest").waitFor({ state: "hidden" });
    await button("Cancel task").click();
    await button("Yes, cancel it").click();
    await shows(region("Transcript").locator("details"), /stopped.*compiling.*9000/s);
    await tab("Inbox").click();
    await card("has left a note").waitFor();
    assert.deepEqual((await card("has left a note").locator("dd").allTextContents()).slice(0, 2), ["The build has begun.", "It takes a while."]);
    await button("Dismiss").click();
    await shows(card("has left a note"), "Dismissed.");
  });

  test("says until when a provider is waited for, and gives a denial's reason to the agent", async () => {
    const waiting = await start("writer", "Anything else");
    const denied = await start("shipper", "Ship the release");
    await open(url);
    await shows(region("Open sessions"), /its provider, until \d+:\d+.*slow down/);
    await shows(region("Waits for you"), "echo shipped");
    await picture("overview");
    await fleet.rhizo("cancel", waiting);
    await tab("Inbox").click();
    await page.getByRole("textbox", { name: "Reason for a denial" }).fill("Not on a Friday");
    await button("Deny").click();
    await assert.rejects(fleet.rhizo("wait", denied), ({ stdout }) => stdout.includes("who says: Not on a Friday"));
  });

  test("cancels a task only once that is confirmed", async () => {
    await open(url, `#/task/${await ask("Shall I go on?")}`);
    await button("Cancel task").click();
    await button("Keep it").click();
    await shows(row("asker"), "needs you");
    await button("Cancel task").click();
    await button("Yes, cancel it").click();
    await shows(row("asker"), "cancelled");
    assert.deepEqual((await fleet.rhizo("tasks", "--open")).tasks, []);
  });

  test("keeps a half-typed answer and its buttons in place while requests come and go", async () => {
    await open(url, "#/inbox");
    const first = await ask("Which size?");
    await card("Which size?").waitFor();
    const second = await ask("Which colour?");
    const answer = card("Which colour?").getByRole("button", { name: "Answer" });
    await card("Which colour?").getByRole("textbox").pressSequentially("bl");
    const place = await answer.boundingBox();

    await fleet.rhizo("cancel", first);
    const third = await ask("Which shape?");
    await shows(card("Which size?"), "no longer waits");
    await card("Which shape?").waitFor();
    assert.deepEqual(await answer.boundingBox(), place);
    await page.keyboard.type("ue");
    await answer.click();
    assert.equal((await fleet.rhizo("wait", second)).result, "blue");

    // Clearing moves the buttons that are left, so they are held. One script does both, to beat the hold's timer.
    await shows(card("Which colour?"), "Answered.");
    await card("Which shape?").getByRole("button", { name: "Deny" }).click({ trial: true });
    const isHeld = await button("Clear ended").evaluate((clear) => {
      clear.click();
      return clear.ownerDocument.querySelector("article button").ariaDisabled;
    });
    assert.equal(isHeld, "true");
    await button("Deny").click();
    await shows(card("Which shape?"), "Denied.");
    await assert.rejects(fleet.rhizo("wait", third));
  });

  test("approves an extension's install, and shows its status and its notice as text", async () => {
    const herald = (/** @type {string[]} */ ...args) => fleet.rhizo("extension", "run", "herald", ...args);
    await open(url, "#/inbox");
    const { task } = await fleet.rhizo("run", "-d", "--to", "installer", "herald");
    await shows(card("wants to install"), /asks for.*attention/);
    assert.deepEqual(await card("wants to install").getByRole("button").allTextContents(), ["Approve", "Deny"]);
    await button("Approve").click();
    assert.equal((await fleet.rhizo("wait", task)).result, "herald");
    await fleet.rhizo("extension", "enable", "herald", "--yes");

    await tab("Overview").click();
    await herald("status", `${MARKUP}\u202e`);
    await herald("notify", `The build is red.\n${MARKUP}`);
    await shows(region("Extensions").getByRole("listitem").filter({ hasText: "herald" }), `${MARKUP}\\u{202e}`);
    await shows(region("Waits for you"), /herald.*says.*The build is red/);
    assert.equal(await page.locator("img").count(), 0);
    await herald("status", "");
    await region("Extensions").waitFor({ state: "detached" });

    await region("Waits for you").getByRole("link", { name: "herald" }).click();
    await shows(card("The build is red"), MARKUP);
    assert.equal(await card("The build is red").locator("a, img").count(), 0);
    assert.deepEqual(await card("The build is red").getByRole("button").allTextContents(), ["Dismiss"]);
    await button("Dismiss").click();
    await shows(card("The build is red"), "Dismissed.");
    assert.deepEqual((await fleet.rhizo("approvals")).approvals, []);
  });

  test("opens a simulation, with nothing to steer", async () => {
    await open((await fleet.dashboard("--sim", SCENARIO, "--seed", "0")).url);
    await shows(region("Simulation"), /seed 0.*no refund is paid twice/);
    await page.getByText("Timeline of all nodes").click();
    await shows(region("Simulation").locator("pre"), "FAULT");
    await shows(region("Simulation").locator("mark"), "refund");
    await picture("simulation");
    assert.equal(await page.locator("form").count(), 0);
    await page.getByLabel("Node").selectOption("office");
    await page.waitForURL(/node=office/);
    await shows(page.getByRole("link", { name: /^Completed/ }), "of 3 tasks");
    await region("Tasks").getByRole("cell").getByRole("link").first().click();
    await row("payer").first().waitFor();
    assert.equal(await page.getByRole("button").count(), 0);
  });

  test("says when the settings are broken, when nothing runs and when its server is gone", async () => {
    const own = await fleet.dashboard();
    await open(own.url, "#/inbox");
    await ask("Still there?");
    await card("Still there?").getByRole("textbox").fill("yes");

    await fleet.write("rhizo.toml", "[broken", "a");
    await shows(page.getByRole("alert"), "keeps its old settings");

    await fleet.rhizo("down", "--grace", "1s");
    await shows(page.getByRole("banner"), "Not running");
    await button("Answer").click();
    await shows(card("Still there?"), "Answered. Nothing is running");

    await card("Still there?").getByRole("link").click();
    await button("Cancel task").click();
    await button("Yes, cancel it").click();
    await shows(page.getByRole("alert"), "The cancel is recorded. Nothing is running.");
    await fleet.git("checkout", "rhizo.toml");
    await fleet.rhizo("up", "-d", "--trust");
    await page.getByRole("alert").waitFor({ state: "detached" });

    assert.deepEqual(complaints, []);
    await own.stop();
    await shows(page.getByRole("alert"), "server is gone");
    complaints = complaints.filter((text) => !text.includes("net::ERR_"));
  });
});
