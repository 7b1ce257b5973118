// The guest's half of a pass: turns a script's promises and timers into messages for the host, and back.
// It runs once, before the snapshot. The host checks all that it sends, since a script can alter built-ins.

/* exported install */

/**
 * @typedef {(kind: string, label: string, text: string) => void} Emit
 * @typedef {{code: string, message: string, cause?: Failure, may_have_run?: boolean}} Failure
 * @typedef {{resolve: (value: unknown) => void, reject: (error: Error) => void, site: Error}} Pending
 */

/**
 * @param {Emit} emit
 * @param {string} builtInNames the modules that every pass has, with spaces between
 * @returns {Emit} takes each input from the host
 */
function install(emit, builtInNames) {
  const { parse, stringify } = JSON;
  const evaluate = globalThis.eval;

  /** @type {Map<number, Pending>} */
  const calls = new Map();
  /** @type {Map<number, () => void>} */
  const timers = new Map();
  /**
   * The errors that came from the host, and where each call was made. Only these keep their code if they end the pass.
   * @type {WeakMap<object, {text: string, site: Error}>}
   */
  const failures = new WeakMap();
  let callCount = 0;
  let timerCount = 0;
  let script = "";
  /** @type {string[]} */
  let probedPaths = [];

  /**
   * JSON with no half of a surrogate pair, which slicing text leaves behind and UTF-8 cannot hold.
   * @param {unknown} value
   * @param {(key: string, value: unknown) => unknown} [replacer]
   */
  function toJson(value, replacer) {
    const text = stringify(value, replacer);
    if (text === undefined) throw new TypeError(`a ${typeof value} is not JSON`);
    return text.includes("\\ud") ? text.replace(/\\(?:\\|ud[89a-f]..)/g, (found) => (found.length > 2 ? "\ufffd" : found)) : text;
  }

  /** @param {unknown} value */
  function show(value) {
    if (typeof value === "string") return value;
    if (value instanceof Error) return `${value.name}: ${value.message}`;
    try {
      const plain = value instanceof Map || value instanceof Set ? [...value] : value;
      return typeof value === "object" ? toJson(plain) : String(value);
    } catch {
      return "[an object that is not JSON]";
    }
  }

  /** @param {Failure} failure @returns {Error} */
  function toError({ message, cause, ...rest }) {
    return Object.assign(new Error(message), rest, cause && { cause: toError(cause) });
  }

  /** @param {unknown} error @param {string} words */
  function lineOf(error, words) {
    const line = error instanceof Error && /<input>:(\d+)/.exec(String(error.stack));
    return line ? ` (${words} ${Math.min(Number(line[1]), script.trimEnd().split("\n").length)})` : "";
  }

  /** @param {string} code @param {unknown} thrown @param {string} [hint] */
  function fail(code, thrown, hint = "") {
    const known = failures.get(/** @type {object} */ (thrown));
    if (known) return emit("fail", lineOf(known.site, "called at line"), known.text);
    let message = "a value that cannot be shown";
    let line = "";
    try {
      // The host cuts it further, once secrets are masked.
      message = show(thrown).slice(0, 65536);
      line = lineOf(thrown, "line");
    } catch {
      // A getter of the thrown value threw in turn.
    }
    const outOfMemory = message.startsWith("InternalError: out of memory");
    if (outOfMemory) emit("fail", "", toJson({ code: "MemoryExceeded", message: "" }));
    else emit("fail", line + hint, toJson({ code, message }));
  }

  /** @param {unknown} result */
  function finish(result) {
    /** @type {(key: string, value: unknown) => unknown} */
    const refuseHollow = (_, value) => {
      // These would silently become {}.
      if (value instanceof Promise) throw new TypeError("it holds a promise; await it");
      if (value instanceof Map || value instanceof Set) throw new TypeError("it holds a Map or a Set; make an array of it");
      return value;
    };
    try {
      emit("return", "", toJson(result ?? null, refuseHollow));
    } catch (error) {
      fail("ResultNotJson", error, "; return only what JSON can hold");
    }
  }

  /**
   * Any name under a module can be called. The host knows which exist, and says so.
   * @param {string} path
   * @returns {unknown}
   */
  function operation(path) {
    /** @param {unknown} [input] */
    const call = (input = {}) =>
      new Promise((resolve, reject) => {
        const site = new Error();
        let text;
        try {
          text = toJson(input);
        } catch (cause) {
          return reject(hostError(toJson({ code: "InvalidInput", message: `\`${path}\`: ${show(cause)}`, may_have_run: false }), site));
        }
        calls.set(callCount++, { resolve, reject, site });
        emit("call", path, text);
      });
    /** @param {string} name */
    const exists = (name) =>
      // `await` and `JSON.stringify` probe for these two.
      (name !== "then" && name !== "toJSON") || probedPaths.some((real) => `${real}.`.startsWith(`${path}.${name}.`));
    return new Proxy(call, { get: (_, name) => (typeof name === "string" && exists(name) ? operation(`${path}.${name}`) : undefined) });
  }

  /** @param {string} text a {@link Failure} as JSON @param {Error} site */
  function hostError(text, site) {
    const error = toError(parse(text));
    failures.set(error, { text, site });
    return error;
  }

  /** @param {boolean} repeats */
  const timer = (repeats) =>
    /** @param {(...args: unknown[]) => void} callback @param {unknown} [delay] @param {unknown[]} args */
    (callback, delay, ...args) => {
      if (typeof callback !== "function") throw new TypeError("a timer needs a function");
      const id = ++timerCount;
      const arm = () => emit("timer", String(id), String(Math.ceil(Math.min(Math.max(Number(delay) || 0, 0), 2 ** 48))));
      timers.set(id, () => {
        if (repeats) arm();
        else timers.delete(id);
        callback(...args);
      });
      arm();
      return id;
    };
  const setTimeout = timer(false);

  /** @param {number} id */
  function clearTimer(id) {
    if (timers.delete(id)) emit("clear", String(id), "");
  }

  /** @param {unknown[]} values */
  const log = (...values) => emit("log", "", values.map(show).join(" "));

  Object.assign(globalThis, {
    console: { log, info: log, warn: log, error: log, debug: log, trace: log, dir: log, table: log },
    setTimeout,
    setInterval: timer(true),
    clearTimeout: clearTimer,
    clearInterval: clearTimer,
    /** @param {number} delay */
    sleep: (delay) => new Promise((resolve) => setTimeout(() => resolve(undefined), delay)),
    /** @param {() => void} callback */
    queueMicrotask: (callback) => void Promise.resolve().then(() => callback()).catch((error) => fail("GuestThrew", error)),
  });

  /** @param {string} name */
  const define = (name) => Reflect.defineProperty(globalThis, name, { value: operation(name), writable: true, configurable: true });

  // Every pass has these, so they are part of the snapshot.
  builtInNames.split(" ").forEach(define);

  /** Every restored snapshot would repeat the built-in generator. This is sfc32, and each pass seeds it. */
  const state = new Int32Array(4);
  function next() {
    const sum = (state[0] + state[1] + state[3]++) | 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = state[2] + (state[2] << 3);
    state[2] = ((state[2] << 21) | (state[2] >>> 11)) + sum;
    return sum >>> 0;
  }
  Math.random = () => ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;

  /**
   * Takes a function body, or what models write instead: an expression, a function, or either in a fence.
   * The wrappers add no line, so errors name the author's own.
   * @param {string} source
   * @returns {() => Promise<unknown>}
   */
  function compile(source) {
    // A regular expression costs as much as a small script, so each runs only if it may match.
    const fenced = source.includes("```") && /^(\s*)```\w*[ \t]*(\r?\n[^]*?)```\s*$/.exec(source);
    let body = fenced ? fenced[1] + fenced[2] : source;
    if (body.startsWith("#!")) body = body.replace(/^#!.*/, "");
    try {
      let expression = (body.includes("export") ? body.replace(/^(\s*)export\s+default\b/, "$1") : body).trimEnd();
      if (expression.endsWith(";")) expression = expression.slice(0, -1);
      const run = evaluate(`(async () => (${expression}\n))`);
      return () => run().then((/** @type {unknown} */ value) => (typeof value === "function" ? value() : value));
    } catch {
      return evaluate(`(async () => {${body}\n})`);
    }
  }

  /** @param {{task: string | null, modules: string[], probed: string[], seed: number[]}} setting @param {string} source */
  function start({ task, modules, probed, seed }, source) {
    state.set(seed);
    script = source;
    probedPaths = probed;
    modules.forEach(define);
    if (task !== null) Reflect.set(globalThis, "task", parse(task));
    let run;
    try {
      run = compile(source);
    } catch (error) {
      return fail("SourceInvalid", error, "; only plain JavaScript runs here, without types or imports");
    }
    run().then(finish, (error) => fail("GuestThrew", error));
  }

  return (kind, label, text) => {
    try {
      if (kind === "start") return start(parse(label), text);
      if (kind === "timer") return timers.get(Number(label))?.();
      const pending = calls.get(Number(label));
      calls.delete(Number(label));
      if (kind === "resolve") pending?.resolve(parse(text));
      else pending?.reject(hostError(text, pending.site));
    } catch (error) {
      fail("GuestThrew", error);
    }
  };
}
