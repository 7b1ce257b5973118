// Makes the calls that the scenario names, or else calls each tool that the server lists.
/** @type {Record<string, (input: object) => Promise<unknown>>} */
const server = Reflect.get(globalThis, "srv");
const context = /** @type {{toolCalls?: {name: string, arguments: object}[]} | null} */ (task.input);

const { items } = await catalog.list({ namespace: "srv" });
const listed = items.map(({ path }) => ({ name: path.slice("srv.".length), arguments: path === "srv.add_numbers" ? { a: 2, b: 3 } : {} }));
const results = [];
for (const call of context?.toolCalls ?? listed) {
  results.push(await server[call.name](call.arguments).catch((error) => error.message));
}
return results;
