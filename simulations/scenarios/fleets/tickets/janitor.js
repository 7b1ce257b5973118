const ids = /** @type {number[]} */ (task.input);
const ends = await Promise.allSettled(ids.map((id) => tracker["close-ticket"]({ id })));
return ends.map((end) => (end.status === "fulfilled" ? "closed" : end.reason.code));
