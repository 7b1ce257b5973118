const orders = /** @type {number[]} */ (task.input);
return await Promise.all(orders.map((input) => mesh.delegate({ to: "payer", input })));
