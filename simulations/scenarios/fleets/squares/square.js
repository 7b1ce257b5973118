await sleep(50);
return Number(task.input) ** 2;
