const path = `notes/${task.id}.txt`;
try {
  await files.write({ path, text: String(task.input) });
} catch (error) {
  if (/** @type {Failure} */ (error).code === "Denied") return "may not write";
  throw error;
}
return (await files.read({ path })).text;
