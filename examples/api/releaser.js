// A command outside the sandbox needs a person, so this task waits for an approval.
const { stdout } = await shell.run({
  argv: ["echo", `Released ${task.input}`],
  escape: { justification: "A release reaches outside the sandbox" },
});
return stdout?.trim();
