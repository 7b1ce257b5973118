const PLAN = "PLAN.md";

/** The start of the plan, or null if there is none. */
const readPlan = () =>
  files.read({ path: PLAN }).then(
    ({ text }) => text.slice(0, 2000),
    (error) => (error.code === "Denied" ? Promise.reject(error) : null),
  );

/** @type {Extension} */
export default {
  // A plan that is there already is an earlier task's.
  activate: async ({ task }) => rhizo.state.set({ key: task, value: { stage: "plan", earlier: await readPlan().catch(() => null) } }),

  prompt: () => `Before you change anything else, write your plan to ${PLAN}: the steps, and how you will check each.`,

  // It asks for each thing once, so an agent that will not comply still ends.
  async settled({ task }, { error }) {
    const { stage, earlier } = await rhizo.state.get({ key: task });
    if (error || stage === "done") return;
    const plan = await readPlan();
    const hasPlan = plan && plan !== earlier;
    await rhizo.state.set({ key: task, value: { stage: hasPlan || stage === "review" ? "done" : "review", earlier } });
    if (hasPlan) {
      await rhizo.send({ text: `Check your work against each step of your plan, mend what is missing, and answer again.\n\n${plan}` });
    } else if (stage === "plan") {
      await rhizo.send({ text: `${PLAN} has no plan for this task. Write it, and answer again.` });
    }
  },

  deactivate: ({ task }) => rhizo.state.delete({ key: task }),
};
