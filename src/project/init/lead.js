// Has the coder make the change in its worktree, and the reviewer read it there.
const { task: coding } = await mesh.start({ to: "coder", input: task.input });
const { result, error, branch } = await mesh.wait({ task: coding });
if (error) throw new Error(error.message);
const review = await mesh.delegate({
  to: "reviewer",
  input: `Review the last commit here, and change nothing. It was to do this:\n${String(task.input)}`,
  workspace: coding,
});
return `${String(result)}\n\nReview:\n${String(review)}\n\nThe work is on ${String(branch)}. To land it: rhizo merge ${coding}`;
