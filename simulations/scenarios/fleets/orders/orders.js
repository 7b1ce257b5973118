const { order, customer } = /** @type {{order: number, customer: string}} */ (task.input);
await mesh.compensate({ operation: "cards.release", input: { order } });
await sleep(2000);
const { value } = await mesh.receive({ name: "shipped", timeout_ms: 600_000 });
await cards.charge({ order }, { step: "charge", retry: { attempts: 5 } });
await mesh.delegate({ to: "accounts", session: customer });
return value;
