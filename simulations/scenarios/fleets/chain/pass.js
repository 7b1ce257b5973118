const left = Number(task.input);
await sleep(10);
if (left === 0) {
  await mesh.send({ to: "operator", text: "at the bottom" });
  return 0;
}
return 1 + (await mesh.delegate({ to: ["red", "green", "blue"][left % 3], input: left - 1 }));
