// The guest's half of a pass: turns a script's promises and timers into messages for the host, and back.
// It runs once, before the snapshot. The host checks all that it sends, since a script can alter built-ins.

/// <reference path="hints.js" />
/// <reference path="lazy.js" />
/// <reference path="pending.js" />

/* exported installPrelude */

/**
 * @typedef {{code: string, message: string, cause?: Failure, may_have_run?: boolean}} Failure
 * @typedef {{resolve: (value: unknown) => void, reject: (error: Error) => void, work: Work}} Call
 */

/**
 * @param {(kind: string, label: string, text: string) => unknown} emit
 * @param {string} builtInNames the modules that every pass has, with spaces between
 * @returns {(kind: string, label: unknown, text: unknown) => void} takes each input from the host
 */
function installPrelude(emit, builtInNames) {
  const { parse, stringify } = JSON;
  const evaluate = globalThis.eval;

  const pending = /** @type {typeof installPending} */ (emit("load", "installPending", ""))();
  const lazy = /** @type {typeof installLazy} */ (emit("load", "installLazy", ""))(emit);
  const hints = () => /** @type {typeof installHints} */ (emit("load", "installHints", ""))(show, lineOf);

  /** @type {Map<number, Call>} */
  const calls = new Map();
  /** @type {Map<number, {fire: () => void, work: Work}>} */
  const timers = new Map();
  /**
   * The errors that came from the host, and where each call was made. Only these keep their code if they end the pass.
   * @type {WeakMap<object, {text: string, site: Error}>}
   */
  const failures = new WeakMap();
  /**
   * The promises that were rejected and have no handler, with their reasons.
   * @type {Map<unknown, unknown>}
   */
  const unhandled = new Map();
  let callCount = 0;
  let timerCount = 0;
  let script = "";
  /** @type {string[]} */
  let probedPaths = [];
  /** @type {string[]} */
  let ownModules = [];
  /** Whether the script is statements, and not one expression. */
  let isBody = false;
  /** Whether an object after a call's input names a step. */
  let hasSteps = true;
  let hasBodyEnded = false;
  /** Whether the pass went on after its body had ended. */
  let wasHeld = false;
  /** @type {unknown} */
  let result;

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
    const site = failures.get(/** @type {object} */ (error))?.site ?? error;
    const line = site instanceof Error && /<input>:(\d+)/.exec(String(site.stack));
    return line ? ` (${words} ${Math.min(Number(line[1]), script.trimEnd().split("\n").length)})` : "";
  }

  /** @param {string} code @param {unknown} thrown @param {string} [hint] */
  function fail(code, thrown, hint = "") {
    const known = failures.get(/** @type {object} */ (thrown));
    if (known) return void emit("fail", lineOf(known.site, "called at line"), known.text);
    let message = "a value that cannot be shown";
    let line = "";
    try {
      message = show(thrown);
      // The host cuts more of the middle, once secrets are masked.
      if (message.length > 65536) message = `${message.slice(0, 32768)}…${message.slice(-32768)}`;
      line = lineOf(thrown, "line");
      reportState();
      if (code === "GuestThrew" && (thrown instanceof ReferenceError || thrown instanceof TypeError)) {
        hint = hints().hidden(thrown, script, [...builtInNames.split(" "), ...ownModules]);
      }
    } catch {
      // A getter of the thrown value threw in turn.
    }
    const outOfMemory = message.startsWith("InternalError: out of memory");
    if (outOfMemory) emit("fail", "", toJson({ code: "MemoryExceeded", message: "" }));
    else emit("fail", line + hint, toJson({ code, message }));
  }

  /** @param {unknown} error */
  const failUncaught = (error) => fail("GuestThrew", error);

  /** @type {(key: string, value: unknown) => unknown} */
  const refuseHollow = (_, value) => {
    // These would silently become {}.
    if (value instanceof Promise) throw new TypeError("it holds a promise; await it");
    if (value instanceof Map || value instanceof Set) throw new TypeError("it holds a Map or a Set; make an array of it");
    return value;
  };

  /** A simulation's stub hands on what it leaves in `task.state`, also if it throws. @type {() => unknown} */
  let reportState = () => undefined;

  /** @param {unknown} returned */
  function finish(returned) {
    try {
      reportState();
      emit("return", "", toJson(returned ?? null, refuseHollow));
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
    /** @param {unknown} [input] @param {unknown} [options] */
    const call = (input = {}, options = undefined) => {
      const { promise, resolve, reject } = Promise.withResolvers();
      const work = pending.open(path === "mesh.delegate" || path === "mesh.wait" || path === "mesh.receive" ? "reply" : "call", path, new Error());
      let text;
      let step;
      try {
        text = toJson(input);
        // `list.map(operation)` passes an index here.
        if (hasSteps && typeof options === "string") throw new TypeError(`name a step with {step: ${toJson(options)}}`);
        if (hasSteps && typeof options === "object" && options !== null) {
          step = toJson("step" in options ? { ...options, step: options.step ?? null } : options);
        }
      } catch (cause) {
        pending.cancel(work);
        reject(hostError(toJson({ code: "InvalidInput", message: `\`${path}\`: ${show(cause)}`, may_have_run: false }), work.site));
        return pending.watch(promise, work);
      }
      calls.set(callCount++, { resolve, reject, work });
      emit("call", path, text);
      if (step !== undefined && step !== "{}") emit("step", "", step);
      return pending.watch(promise, work);
    };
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

  /**
   * @param {"sleep" | "timeout" | "interval"} kind
   * @param {() => void} callback
   * @param {unknown} delay
   */
  function startTimer(kind, callback, delay) {
    const id = ++timerCount;
    const millis = Math.ceil(Math.min(Math.max(Number(delay) || 0, 0), 2 ** 48));
    const arm = () => emit("timer", String(id), String(millis));
    const work = pending.open(kind, kind, new Error(), millis);
    const fire = () => {
      if (kind === "interval") arm();
      else timers.delete(id);
      pending.resume(work, millis);
      callback();
    };
    timers.set(id, { fire, work });
    arm();
    return { id, work };
  }

  /** @param {"timeout" | "interval"} kind */
  const timer = (kind) =>
    /** @param {(...args: unknown[]) => void} callback @param {unknown} [delay] @param {unknown[]} args */
    (callback, delay, ...args) => {
      if (typeof callback !== "function") throw new TypeError("a timer needs a function");
      return startTimer(kind, () => callback(...args), delay).id;
    };

  /** @param {number} id */
  function clearTimer(id) {
    const cleared = timers.get(id);
    if (!cleared) return;
    timers.delete(id);
    pending.cancel(cleared.work);
    emit("clear", String(id), "");
  }

  /** @param {unknown} delay */
  function sleep(delay) {
    if (hasSteps && (typeof delay === "string" || typeof delay === "object") && Number.isNaN(Number(delay))) {
      throw new TypeError("`sleep` takes a number of milliseconds");
    }
    const { promise, resolve } = Promise.withResolvers();
    return pending.watch(promise, startTimer("sleep", () => resolve(undefined), delay).work);
  }

  /** @param {unknown[]} values */
  const log = (...values) => void emit("log", "", values.map(show).join(" "));

  Object.assign(globalThis, {
    console: { log, info: log, warn: log, error: log, debug: log, trace: log, dir: log, table: log },
    setTimeout: timer("timeout"),
    setInterval: timer("interval"),
    clearTimeout: clearTimer,
    clearInterval: clearTimer,
    sleep,
    /** @param {() => void} callback */
    queueMicrotask: (callback) => void Promise.resolve().then(() => callback()).catch(failUncaught),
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
      isBody = true;
      return evaluate(`(async () => {${body}\n})`);
    }
  }

  /**
   * @param {{task: string | null, modules: string[], probed: string[], seed: number[], edition: number, reportsState: boolean}} setting
   * @param {string} source
   */
  function start({ task, modules, probed, seed, edition, reportsState }, source) {
    state.set(seed);
    script = source;
    probedPaths = probed;
    ownModules = modules;
    hasSteps = edition >= 2;
    if (edition === 0) {
      lazy.revert();
      pending.revert();
    }
    modules.forEach(define);
    if (task !== null) Reflect.set(globalThis, "task", parse(task));
    if (reportsState) reportState = () => emit("state", "", toJson(Reflect.get(globalThis, "task").state ?? null, refuseHollow));
    let run;
    try {
      run = compile(source);
    } catch (error) {
      return fail("SourceInvalid", error, "; only plain JavaScript runs here, without types or imports");
    }
    run().then(edition === 0 ? finish : keep, failUncaught);
  }

  /** The body has ended, but the pass may not have. @param {unknown} value */
  function keep(value) {
    hasBodyEnded = true;
    result = value;
  }

  /** Ends the pass if its body has ended and nothing holds it, and logs what it leaves undone. */
  function endIfDone() {
    if (!hasBodyEnded) return;
    const hasValue = result !== undefined;
    if (pending.opened.size > 0 && pending.holdsPass(hasValue)) {
      wasHeld = true;
      return;
    }
    if (wasHeld && hasValue) log("[the script returned before its async work had ended, so the result may lack some of it; await that work]");
    if (pending.opened.size > 0) {
      const dropped = pending.dropped();
      if (dropped.length > 0) log(hints().dropped(dropped));
    }
    if (unhandled.size > 0) {
      // A script that returns nothing has its outcome in the code that it left running. A bare call is only logged.
      const fatal = hasValue ? undefined : unhandled.keys().find((promise) => !pending.isWatched(promise));
      const others = [...unhandled].filter(([promise]) => promise !== fatal).map(([, error]) => error);
      if (others.length > 0) log(hints().uncaught(others));
      if (fatal) return failUncaught(unhandled.get(fatal));
    }
    if (!hasValue && isBody && mayHaveUncalled()) {
      for (const line of hints().uncalled(script, callCount > 0)) log(line);
    }
    finish(result);
  }

  /** Spares most scripts the search for a function that is never called. */
  function mayHaveUncalled() {
    const signs = callCount > 0 ? ["function main", "main ="] : ["function", "=>"];
    return signs.some((sign) => script.includes(sign));
  }

  return (kind, label, text) => {
    try {
      if (kind === "idle") return endIfDone();
      if (kind === "unhandled") return void unhandled.set(label, text);
      if (kind === "handled") return void unhandled.delete(label);
      if (kind === "start") return start(parse(String(label)), String(text));
      if (kind === "timer") return timers.get(Number(label))?.fire();
      const call = calls.get(Number(label));
      if (!call) return;
      calls.delete(Number(label));
      pending.resume(call.work);
      if (kind === "resolve") call.resolve(parse(String(text)));
      else call.reject(hostError(String(text), call.work.site));
    } catch (error) {
      failUncaught(error);
    }
  };
}
