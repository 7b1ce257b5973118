const { value } = await session.get({ key: "orders" });
await sleep(1500);
await session.set({ key: "orders", value: Number(value) + 1 });
