const PLAN = "PLAN.md";

/** @type {Extension} */
export default {
  activate: ({ task }) => rhizo.state.set({ key: task, value: "plan" }),

  prompt: () => `Before you change anything else, write your plan to ${PLAN}: the steps, and how you will check each.`,

  // It asks for each thing once, so an agent that will not comply still ends.
  async settled({ task }, { error }) {
    const stage = await rhizo.state.get({ key: task });
    if (error || stage === "done") return;
    const plan = await files.read({ path: PLAN }).catch((error) => (error.code === "Denied" ? Promise.reject(error) : null));
    await rhizo.state.set({ key: task, value: plan || stage === "review" ? "done" : "review" });
    if (plan) {
      await rhizo.send({ text: `Check your work against each step of your plan, mend what is missing, and answer again.\n\n${plan.text.slice(0, 2000)}` });
    } else if (stage === "plan") {
      await rhizo.send({ text: `There is no ${PLAN}. Write it, and answer again.` });
    }
  },

  deactivate: ({ task }) => rhizo.state.delete({ key: task }),
};
