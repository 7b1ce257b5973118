return { closed: task.input };
