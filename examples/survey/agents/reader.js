// Reads each file in the task's list. Lines are counted as `wc -l` does, and marks as `grep -c` does.

const MARK = "TODO";

/** @type {Map<string, string>} */
const LANGUAGES = new Map(
  Object.entries({
    C: "c h", "C++": "cc cpp cxx hpp", "C#": "cs", CSS: "css", Go: "go", HTML: "htm html", Java: "java",
    JavaScript: "cjs js jsx mjs", JSON: "json", Kotlin: "kt", Markdown: "md", PHP: "php", Python: "py pyi", Ruby: "rb",
    Rust: "rs", Shell: "bash sh", SQL: "sql", Swift: "swift", Text: "txt", TOML: "toml", TypeScript: "ts tsx",
    XML: "xml", YAML: "yaml yml",
  }).flatMap(([name, endings]) => endings.split(" ").map((ending) => /** @type {const} */ ([ending, name]))),
);

/**
 * A large file comes in pages, so a line may begin on one and end on the next.
 * @param {string} path
 */
async function scan(path) {
  /** @type {{path: string, line: number, text: string}[]} */
  const todos = [];
  let [lines, todoCount, bytes, start, tail, marked] = [0, 0, 0, "", "", false];
  /** @param {string} piece */
  const extend = (piece) => {
    marked ||= (tail + piece).includes(MARK);
    start ||= piece.slice(0, 400);
    tail = (tail + piece).slice(1 - MARK.length);
  };
  const endLine = () => {
    if (marked && todoCount++ < 10) todos.push({ path, line: lines + 1, text: start.trim().slice(0, 100) });
    [start, tail, marked] = ["", "", false];
  };
  for (let /** @type {number | undefined} */ offset = 0; offset !== undefined; ) {
    /** @type {Awaited<ReturnType<typeof files.read>>} */
    const page = await files.read({ path, offset });
    if (page.text.includes("\0")) return null;
    [bytes, offset] = [page.size, page.next_offset];
    const pieces = page.text.split("\n");
    const last = pieces.pop() ?? "";
    if (!marked && !(tail + page.text).includes(MARK)) {
      lines += pieces.length;
      if (pieces.length > 0) endLine();
    } else {
      for (const piece of pieces) {
        extend(piece);
        endLine();
        lines++;
      }
    }
    extend(last);
  }
  endLine();
  return { lines, bytes, todos, todoCount };
}

const survey = {
  languages: /** @type {Record<string, {files: number, lines: number}>} */ ({}),
  largest: /** @type {{path: string, lines: number, bytes: number}[]} */ ([]),
  todos: /** @type {{path: string, line: number, text: string}[]} */ ([]),
  todoCount: 0,
  binary: 0,
  unreadable: 0,
};

for (const path of /** @type {string[]} */ (task.input)) {
  const file = await scan(path).catch(() => undefined);
  if (!file) {
    survey[file === null ? "binary" : "unreadable"]++;
    continue;
  }
  const language = LANGUAGES.get(/\.(\w+)$/.exec(path)?.[1].toLowerCase() ?? "") ?? "Other";
  const count = (survey.languages[language] ??= { files: 0, lines: 0 });
  count.files++;
  count.lines += file.lines;
  survey.largest.push({ path, lines: file.lines, bytes: file.bytes });
  survey.todos.push(...file.todos);
  survey.todoCount += file.todoCount;
}

return { ...survey, largest: survey.largest.sort((a, b) => b.bytes - a.bytes).slice(0, 5), todos: survey.todos.slice(0, 10) };
