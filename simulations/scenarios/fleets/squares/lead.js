// If one worker has left the mesh, the other does its share.
/** @param {number} input */
async function square(input) {
  const [first, second] = input % 2 ? ["left", "right"] : ["right", "left"];
  try {
    return await mesh.delegate({ to: first, input });
  } catch (error) {
    if (!["Undeliverable", "UnknownAgent"].includes(/** @type {Failure} */ (error).code)) throw error;
    return await mesh.delegate({ to: second, input });
  }
}

const squares = await Promise.all(Array.from({ length: Number(task.input) }, (_, n) => square(n + 1)));
return squares.reduce((sum, next) => sum + next, 0);
