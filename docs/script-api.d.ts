// What a Rhizo script sees. `rhizo tools types` writes this file.

interface Failure {
  code: string;
  message: string;
  cause?: Failure;
  may_have_run?: boolean;
}

/** Names a call, which then has one idempotency key and one result, however often it is made. */
interface StepOptions {
  step: string;
  retry?: { attempts: number; delay_ms?: number; max_delay_ms?: number };
}

declare const task: { id: string; from: string; input: unknown; kind: "task" | "note" };
declare const console: Record<"log" | "info" | "warn" | "error" | "debug", (...values: unknown[]) => void>;
declare function sleep(ms: number): Promise<void>;
declare function setTimeout(callback: () => void, ms?: number): number;
declare function setInterval(callback: () => void, ms?: number): number;
declare function clearTimeout(id: number): void;
declare function clearInterval(id: number): void;
declare function structuredClone<T>(value: T): T;
declare class TextEncoder {
  encode(text?: string): Uint8Array;
}
declare class TextDecoder {
  decode(bytes?: ArrayBuffer | ArrayBufferView): string;
}
declare function atob(base64: string): string;
declare function btoa(bytes: string): string;
declare const crypto: {
  randomUUID(): string;
  getRandomValues<T extends ArrayBufferView>(array: T): T;
};
declare class URL {
  constructor(address: string | URL, base?: string | URL);
  static canParse(address: string | URL, base?: string | URL): boolean;
  static parse(address: string | URL, base?: string | URL): URL | null;
  href: string;
  protocol: string;
  username: string;
  password: string;
  host: string;
  hostname: string;
  port: string;
  pathname: string;
  search: string;
  hash: string;
  readonly origin: string;
  readonly searchParams: URLSearchParams;
}
declare class URLSearchParams {
  constructor(init?: string | Iterable<[string, string]> | Record<string, string>);
  readonly size: number;
  get(name: string): string | null;
  getAll(name: string): string[];
  has(name: string, value?: string): boolean;
  append(name: string, value: string): void;
  set(name: string, value: string): void;
  delete(name: string, value?: string): void;
  sort(): void;
  forEach(callback: (value: string, name: string) => void): void;
  entries(): IterableIterator<[string, string]>;
  keys(): IterableIterator<string>;
  values(): IterableIterator<string>;
  [Symbol.iterator](): IterableIterator<[string, string]>;
}

declare const catalog: {
  /** Get the TypeScript declarations of operations, or of whole modules. */
  describe(input: {
    paths: string[];
    /** Default 16384 */
    max_bytes?: number | null;
  }, step?: StepOptions): Promise<{ declarations: string }>;
  /** List the operations that you may call. */
  list(input?: {
    /** Only what is under this name */
    namespace?: string | null;
    /** Default 50 */
    limit?: number | null;
    /** The last page's next_cursor */
    cursor?: string | null;
  }, step?: StepOptions): Promise<{
    items: ({ path: string; description: string; access: "read" | "write" })[];
    next_cursor: string | null;
  }>;
  /** Find operations by what they do, the best match first. */
  search(input: {
    /** Plain words */
    query: string;
    /** Default 10 */
    limit?: number | null;
  }, step?: StepOptions): Promise<{
    items: ({ path: string; description: string; access: "read" | "write" })[];
    next_cursor: string | null;
  }>;
};

declare const extensions: {
  /** Ask the person to install an extension. Only they can then enable it. @write */
  install(input: {
    /** A folder in the workspace, or a git URL */
    source: string;
  }, step?: StepOptions): Promise<any>;
};

declare const files: {
  /** Replace `old` with `new` in a file. It must stand in one place, unless you set `replace_all`. @write */
  edit(input: {
    path: string;
    /** The exact text, without line numbers */
    old: string;
    "new": string;
    replace_all?: boolean | null;
  }, step?: StepOptions): Promise<{ replaced: number; diff: string }>;
  /** Find files by a pattern such as src/*.rs, where ** stands for any folders. */
  glob(input: {
    pattern: string;
    /** The last path of a truncated result, to get the rest */
    after?: string | null;
  }, step?: StepOptions): Promise<{ paths: string[]; truncated?: true }>;
  /** Search files for a regular expression. */
  grep(input: {
    pattern: string;
    /** A file or folder */
    path?: string | null;
    /** Only files like *.rs or src/**\/*.{js,ts} */
    glob?: string | null;
    /** Lines to show around each match */
    context?: number | null;
  }, step?: StepOptions): Promise<{
    matches: {
      path: string;
      line: number;
      text: string;
      before?: string[];
      after?: string[];
      truncated?: true;
    }[];
    truncated?: true;
  }>;
  /** List a folder. */
  list(input?: { path?: string | null }, step?: StepOptions): Promise<{
    entries: ({ name: string; kind: "file" | "folder" | "symlink" | "other"; size: number })[];
    truncated?: true;
  }>;
  /** Read a file as text. */
  read(input: {
    path: string;
    /** The line to start at, from 1 */
    line?: number | null;
    /** How many lines to read */
    lines?: number | null;
    /** Or the byte to start at */
    offset?: number | null;
    /** The most bytes to read */
    limit?: number | null;
  }, step?: StepOptions): Promise<{
    text: string;
    size: number;
    line?: number;
    truncated?: true;
    next_line?: number;
    next_offset?: number;
    lossy?: true;
  }>;
  /** Create or replace a file. @write */
  write(input: { path: string; text: string }, step?: StepOptions): Promise<any>;
};

declare const http: {
  /** Send an HTTP request. Any status resolves, so check it. Methods other than GET and HEAD need a write grant. */
  request(input: {
    url: string;
    /** Default GET */
    method?: string | null;
    headers?: { [key: string]: string } | null;
    body?: string | null;
  }, step?: StepOptions): Promise<{
    status: number;
    /** After any redirects */
    url: string;
    headers: { [key: string]: string };
    text: string;
    truncated?: boolean;
    lossy?: boolean;
  }>;
};

declare const images: {
  /** Look at a PNG, JPEG or WebP file. It is shown after the result, under the name that this returns. */
  view(input: { path: string }, step?: StepOptions): Promise<string>;
};

declare const mesh: {
  /** Cancel a started task. @write */
  cancel(input: {
    /** An id from `mesh.start` */
    task: string;
  }, step?: StepOptions): Promise<any>;
  /** Register a call to make if this task fails, is cancelled or runs out of time. The last runs first. @write */
  compensate(input: {
    /** Such as "bank.reverse" */
    operation: string;
    input: any;
    /** Default: 10 attempts */
    retry?: {
      /** Tries in all */
      attempts: number;
      /** The first wait. Default 1,000 */
      delay_ms?: number | null;
      /** The longest wait. Default 60,000, or the first if that is longer */
      max_delay_ms?: number | null;
    } | null;
  }, step?: StepOptions): Promise<any>;
  /** Give an agent a task, wait, and get its result. Several calls at once run side by side. @write */
  delegate(input: {
    /** The agent's name */
    to: string;
    /** What it should do. It sees nothing of your conversation */
    input?: any;
    timeout_ms?: number | null;
    /** A JSON Schema that the result must fit */
    schema?: any;
    /** An earlier task of yours for this agent. It goes on with that conversation, in that workspace */
    continue?: string | null;
    /** Cancel that task if it is still open */
    interrupt?: boolean | null;
    budget_usd?: number | null;
    /** Have it work in the worktree of a task that you sent, in one that you merged, or in yours with "own" */
    workspace?: string | null;
    /** A key of your choice. Your tasks for this agent under one key take turns, as one conversation */
    session?: string | null;
  }, step?: StepOptions): Promise<any>;
  /** Show what has been changed in a task's worktree. */
  diff(input?: {
    /** A task that you sent, or a workspace that you merged. Default: your own workspace */
    task?: string | null;
    /** Only this file or folder */
    path?: string | null;
    /** The byte of the diff to start at */
    offset?: number | null;
  }, step?: StepOptions): Promise<{
    branch: string;
    files: { path: string; added: number; removed: number }[];
    diff: string;
    next_offset: number | null;
  }>;
  /** Leave out the work of tasks that is not wanted. The user lands all other work of your delegates, whether you have merged it or not. @write */
  discard(input: {
    /** Ended tasks that you sent, or workspaces that you merged */
    tasks: string[];
  }, step?: StepOptions): Promise<any>;
  /** List the agents that you may address. */
  members(input?: {}, step?: StepOptions): Promise<{ name: string; description: string }[]>;
  /** Merge the work of several tasks in a new worktree, and learn of any conflicts. The user's folder is not touched. @write */
  merge(input: {
    /** Ended tasks that you sent, or workspaces that you merged */
    tasks: string[];
  }, step?: StepOptions): Promise<{ workspace: string; branch: string; conflicts: string[] }>;
  /** Read a long reply, a page at a time. */
  read(input: {
    task: string;
    /** The byte to start at */
    offset?: number | null;
  }, step?: StepOptions): Promise<{ text: string; next_offset: number | null }>;
  /** Wait for the next signal of this name. @write */
  receive(input: {
    name: string;
    /** After this long it fails with DeadlineExceeded */
    timeout_ms?: number | null;
  }, step?: StepOptions): Promise<{ value: any }>;
  /** Send a note that needs no reply. @write */
  send(input: {
    /** An agent, or "operator" for the person */
    to: string;
    text: string;
  }, step?: StepOptions): Promise<any>;
  /** Send a started task a named value. @write */
  signal(input: {
    /** An id from `mesh.start` */
    task: string;
    name: string;
    value?: any;
  }, step?: StepOptions): Promise<any>;
  /** Create an agent like an existing one. @write */
  spawn(input: {
    name: string;
    /** The agent to copy */
    template: string;
    /** The same id again makes no second agent. Default: the name */
    request_id?: string | null;
  }, step?: StepOptions): Promise<{ name: string }>;
  /** Give an agent a task without waiting. @write */
  start(input: {
    /** The agent's name */
    to: string;
    /** What it should do. It sees nothing of your conversation */
    input?: any;
    timeout_ms?: number | null;
    /** A JSON Schema that the result must fit */
    schema?: any;
    /** An earlier task of yours for this agent. It goes on with that conversation, in that workspace */
    continue?: string | null;
    /** Cancel that task if it is still open */
    interrupt?: boolean | null;
    budget_usd?: number | null;
    /** Have it work in the worktree of a task that you sent, in one that you merged, or in yours with "own" */
    workspace?: string | null;
    /** A key of your choice. Your tasks for this agent under one key take turns, as one conversation */
    session?: string | null;
  }, step?: StepOptions): Promise<{ task: string }>;
  /** Wait for a started task. */
  wait(input: {
    /** An id from `mesh.start` */
    task: string;
  }, step?: StepOptions): Promise<{
    task: string;
    from: string;
    outcome: "completed" | "failed" | "cancelled" | "undeliverable";
    result: any;
    branch: string | null;
    error: { code: string; message: string } | null;
    compensations?: ({ operation: string; outcome: "completed" | "failed" | "skipped" })[];
    usage: { input_tokens: number; output_tokens: number; cost_usd: number | null };
  }>;
};

declare const session: {
  /** Read a value of this session's memory, or null. */
  get(input: { key: string }, step?: StepOptions): Promise<{ value: any }>;
  /** List the keys of this session's memory. */
  keys(input?: {}, step?: StepOptions): Promise<{ keys: string[] }>;
  /** Keep a value in this session's memory, for its later tasks too. @write */
  set(input: {
    key: string;
    /** Any JSON. null deletes the key */
    value: any;
  }, step?: StepOptions): Promise<any>;
};

declare const shell: {
  /** End a background process and all that it started. */
  kill(input: { handle: string }, step?: StepOptions): Promise<any>;
  /** Get a background process's status and the end of its output. */
  poll(input: {
    handle: string;
    /** Of each stream. Default 4096 */
    max_bytes?: number | null;
  }, step?: StepOptions): Promise<{
    running: boolean;
    exit_code: number | null;
    signal: number | null;
    cpu_exceeded: boolean;
    timed_out: boolean;
    stdout: string;
    stderr: string;
    truncated?: boolean;
    overflowed?: boolean;
    lossy?: boolean;
  }>;
  /** Run a command, in a sandbox where it can write your folder and $TMPDIR. With `background` it returns a handle: you get a note when it ends, and it ends with your task. */
  run(input?: {
    /** Text for bash */
    command?: string | null;
    /** Or a program and its arguments, which need no quoting */
    argv?: string[] | null;
    cwd?: string | null;
    stdin?: string | null;
    background?: boolean | null;
    timeout_ms?: number | null;
    /** Of each stream */
    max_bytes?: number | null;
    /** Ask a person to let it run outside the sandbox, with the network. Prefer argv, which they can allow for good */
    escape?: { justification: string } | null;
  }, step?: StepOptions): Promise<{
    handle?: string;
    exit_code?: number;
    stdout?: string;
    stderr?: string;
    signal?: number | null;
    cpu_exceeded?: boolean;
    timed_out?: boolean;
    truncated?: boolean;
    stdout_tail?: string;
    stderr_tail?: string;
    lossy?: boolean;
  }>;
  /** Write a line to a background process. */
  stdin(input: {
    handle: string;
    line?: string | null;
    /** End its input */
    close?: boolean | null;
  }, step?: StepOptions): Promise<any>;
  /** Wait until a background process has ended, and return what `poll` would. */
  wait(input: {
    handle: string;
    /** Default 10 minutes */
    timeout_ms?: number | null;
  }, step?: StepOptions): Promise<any>;
};

declare const user: {
  /** Ask the person a question, and wait. It is denied if nobody is there. @write */
  ask(input: { question: string }, step?: StepOptions): Promise<{ answer: string }>;
};
