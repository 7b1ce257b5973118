return { receipt: `refund-${/** @type {{order: number}} */ (task.input).order}` };
