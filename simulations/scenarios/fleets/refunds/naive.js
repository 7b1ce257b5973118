// Wrong on purpose: a call that failed may still have paid.
for (let tries = 0; tries < 3; tries++) {
  try {
    await bank.refund({ order: task.input });
    return "refunded";
  } catch {
    await sleep(1000);
  }
}
return "failed";
