await todo.add({ steps: ["read", "write"], remind_ms: 3000 });
await sleep(1500);
await todo.add({ steps: ["check"] });
return todo.done({ step: 1 });
