// What was spent, by whom, and how near that is to each limit.

import * as api from "./api.js";
import { code, empty, h, number, panel, table } from "./dom.js";

const NEAR = 0.8;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 });

/** @param {number} amount */
const dollars = (amount) => `$${amount.toFixed(amount > 0 && amount < 0.1 ? 4 : 2)}`;

/** @param {api.Usage} usage */
const mark = (usage) => (usage.estimated ? "~" : "");

/** @param {api.Usage} usage */
const tokenCount = (usage) => usage.input_tokens + usage.output_tokens;

/** The dollars that have a price. @param {api.Usage} usage */
const known = (usage) => usage.cost_usd ?? usage.priced_usd ?? 0;

/** The known sum, with a plus where some model has no price. @param {api.Usage} usage */
export function cost(usage) {
  if (usage.cost_usd === null && !known(usage)) return "unpriced";
  return mark(usage) + dollars(known(usage)) + (usage.cost_usd === null ? "+" : "");
}

/** @param {api.Usage} usage */
export const tokens = (usage) => `${mark(usage)}${compact.format(tokenCount(usage))} tokens`;

/** @param {number} share */
const bar = (share) => h("span.fill", { "--share": Math.min(1, share || 0).toFixed(4) });

/** @param {api.Gauge[]} limits */
export function gauges(limits) {
  return h("ul.gauges", null, limits.map(({ limit, used, most, per }) => {
    const [share, show] = [most ? used / most : 1, limit.endsWith("cost_usd") ? dollars : number];
    const words = `${show(used)} of ${show(most)}${per ? ` per ${per}` : ""}`;
    return h("li", { key: limit, "data-state": share >= 1 ? "failed" : share >= NEAR ? "waiting" : "completed" },
      code(limit),
      h("span", null, words),
      h("div.track", { role: "meter", "aria-label": limit, "aria-valuenow": Math.min(used, most), "aria-valuemax": most, "aria-valuetext": words },
        bar(share)));
  }));
}

/** @param {api.Usage} total */
export const estimateNote = (total) => [
  total.estimated && h("p.footnote", null, "~ marks an estimate: of a request whose use was never reported, or of an outside agent, whose spend can pass a limit."),
  total.cost_usd === null && known(total) > 0 && h("p.footnote", null, "+ marks a sum that leaves out a model without a price."),
];

/** @param {api.Costs} costs */
function byAgent({ agents, total, limits }) {
  // Dollars compare only where all have a price.
  const weight = (/** @type {api.Usage} */ usage) => (total.cost_usd ? (usage.cost_usd ?? 0) : tokenCount(usage));
  const ranked = Object.entries(agents).sort(([, a], [, b]) => weight(b) - weight(a));
  if (!ranked.length && limits.some((limit) => limit.used > 0)) return empty("The tasks that have spent this were pruned. Limits still count them.");
  if (!ranked.length) return empty("No task in the ledger has used a model. Script agents cost nothing.");
  /** @param {string} name @param {api.Usage} usage */
  const row = (name, usage) =>
    h("tr", { key: usage === total ? "" : name, class: usage === total && "total" },
      h("td.clip", null, name),
      h("td.wide", null, usage !== total && h("div.track", { "data-state": "running" }, bar(weight(usage) / weight(ranked[0][1])))),
      [usage.input_tokens, usage.output_tokens].map((it) => h("td.figure", null, mark(usage) + number(it))),
      h("td.figure", null, cost(usage)));
  return table("spend", ["Agent.name", ".wide", "Tokens in.figure", "Tokens out.figure", "Cost.figure"],
    [row("All agents", total), ranked.map(([name, usage]) => row(name, usage))]);
}

/** @returns {Promise<import("./main.js").Screen>} */
export async function spendView() {
  const costs = await api.cost();
  const noLimits = empty("No limit is set over all tasks. ", code("[limits.mesh]"), " in the fleet file sets one.");
  return {
    key: "spend",
    render: ({ overview }) => [
      h("div.heading", null, h("h1", null, "Spend"), h("p", null, `${cost(costs.total)} and ${tokens(costs.total)}, over all tasks in the ledger`)),
      h("div.columns", null,
        h("div.stack.side.first", null, panel("Limits", "in this period",
          costs.limits.length ? gauges(costs.limits) : overview.simulation ? empty("A task's own page shows its limits.") : noLimits)),
        panel("By agent", costs.total.estimated && "~ marks an estimate", byAgent(costs), estimateNote(costs.total))),
    ],
  };
}
