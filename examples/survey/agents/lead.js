// Lists the folder, hands the files to readers in batches, and adds up what they find.
// The task may be a glob pattern such as "src/**". Anything else means the whole folder.

/**
 * @typedef {{path: string, lines: number, bytes: number}} Size
 * @typedef {{path: string, line: number, text: string}} Todo
 * @typedef {{languages: Record<string, {files: number, lines: number}>, largest: Size[], todos: Todo[],
 *   todoCount: number, binary: number, unreadable: number}} Survey
 */

const pattern = typeof task.input === "string" && /^\S*\*\S*$/.test(task.input) ? task.input : "**";

/** @type {string[]} */
let paths = [];
for (let more = true; more; ) {
  const page = await files.glob({ pattern, after: paths.at(-1) });
  paths = paths.concat(page.paths);
  more = page.truncated === true;
}

// Enough batches to keep every reader busy, and few enough to stay within the limit on tasks.
const size = Math.max(20, Math.ceil(paths.length / 500));
const batches = Array.from({ length: Math.ceil(paths.length / size) }, (_, i) => paths.slice(i * size, (i + 1) * size));
/** @type {Survey[]} */
const parts = await Promise.all(batches.map((input) => mesh.delegate({ to: "reader", input })));

/** @type {Map<string, {files: number, lines: number}>} */
const languages = new Map();
for (const [name, count] of parts.flatMap((part) => Object.entries(part.languages))) {
  const total = languages.get(name) ?? { files: 0, lines: 0 };
  languages.set(name, { files: total.files + count.files, lines: total.lines + count.lines });
}

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
/** @param {string | number} first @param {string | number} second @param {string} name */
const row = (first, second, name) => `${String(first).padStart(10)}${String(second).padStart(10)}  ${name}`;

const counts = [...languages].sort(([, a], [, b]) => b.lines - a.lines);
const largest = parts.flatMap((part) => part.largest).sort((a, b) => b.bytes - a.bytes);
const todos = parts.flatMap((part) => part.todos).slice(0, 10);
const todoCount = sum(parts.map((part) => part.todoCount));

return [
  row("lines", "files", "language"),
  ...counts.map(([name, count]) => row(count.lines, count.files, name)),
  row(sum(counts.map(([, count]) => count.lines)), sum(counts.map(([, count]) => count.files)), "total"),
  "",
  row("bytes", "lines", "largest files"),
  ...largest.slice(0, 5).map((file) => row(file.bytes, file.lines, file.path)),
  "",
  `Lines with TODO: ${todoCount}`,
  ...todos.map((todo) => `  ${todo.path}:${todo.line}: ${todo.text}`),
  ...(todoCount > todos.length ? [`  and ${todoCount - todos.length} more`] : []),
  "",
  `Left out: ${sum(parts.map((part) => part.binary))} binary, ${sum(parts.map((part) => part.unreadable))} unreadable`,
].join("\n");
