/** @typedef {{text: string, done: boolean}[]} List */

/** @param {string} id @returns {Promise<List>} */
const read = async (id) => (await rhizo.state.get({ key: id })) ?? [];

/** @param {List} list */
const show = (list) => list.map(({ text, done }, place) => `${place + 1}. [${done ? "x" : " "}] ${text}`).join("\n");

/** What it was not allowed is left undone. @param {Promise<unknown>} call */
const ifAllowed = (call) => call.catch((error) => (error.code === "Denied" ? null : Promise.reject(error)));

/** Only lists with open steps are kept. @param {string} id @param {List} list */
async function write(id, list) {
  const isOpen = list.some((step) => !step.done);
  await (isOpen ? rhizo.state.set({ key: id, value: list }) : rhizo.state.delete({ key: id }));
  if (!isOpen) await ifAllowed(rhizo.timers.clear({ name: id }));
  const lists = (await rhizo.state.list()).length;
  await ifAllowed(rhizo.status({ text: lists ? `open lists: ${lists}` : "" }));
  return show(list);
}

/** @param {Session} session */
async function reminder({ id }) {
  const list = await read(id);
  return list.length ? `Your task list:\n${show(list)}` : "";
}

/** @type {Extension} */
export default {
  prompt: async (session) => `For work of several steps, keep a list with todo.add and todo.done.\n${await reminder(session)}`,
  handoff: reminder,
  tools: {
    async add({ steps, remind_ms }, { id }) {
      if (remind_ms !== undefined) await rhizo.timers.set({ name: id, after_ms: remind_ms });
      return write(id, [...(await read(id)), ...steps.map((/** @type {string} */ text) => ({ text, done: false }))]);
    },
    async done({ step }, { id }) {
      const list = await read(id);
      if (!list[step - 1]) throw new Error(`there is no step ${step}`);
      list[step - 1].done = true;
      return write(id, list);
    },
  },
  async timer({ name }, session) {
    await rhizo.notify({ text: `${session?.agent} has steps left in task ${name}:\n${show(await read(name))}` });
  },
  commands: {
    async show() {
      const lists = await Promise.all((await rhizo.state.list()).map(async (id) => `${id}\n${show(await read(id))}`));
      return lists.join("\n\n") || "No list has open steps.";
    },
    async clear() {
      for (const id of await rhizo.state.list()) await write(id, []);
    },
  },
};
