for (let tries = 0; tries < 3; tries++) {
  try {
    await bank.refund({ order: task.input });
    return "refunded";
  } catch (error) {
    // Only a call that surely did not run is safe to make again.
    if (/** @type {Failure} */ (error).may_have_run !== false) return "check with the bank";
    await sleep(1000);
  }
}
return "failed";
