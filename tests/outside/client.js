// Makes the calls that the scenario names, or else calls each tool that the server lists.
/** @type {Record<string, (input: object) => Promise<unknown>>} */
const server = Reflect.get(globalThis, "srv");
const context = /** @type {{toolCalls?: {name: string, arguments: object}[]} | null} */ (task.input);

const { items } = await catalog.list({ namespace: "srv" });
/** @type {Record<string, object>} */
const inputs = { "srv.add_numbers": { a: 2, b: 3 }, "srv.valid_tool": { region: "north" } };
const listed = items.map(({ path }) => ({ name: path.slice("srv.".length), arguments: inputs[path] ?? {} }));
const results = [];
for (const call of context?.toolCalls ?? listed) {
  results.push(await server[call.name](call.arguments).catch((error) => error.message));
}
return results;
