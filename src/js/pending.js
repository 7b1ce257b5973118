// Decides whether a pass goes on after its last statement, as it must for `main();` without `await`.
//
// It goes on while code waits for a call or a timer. JavaScript does not tell which code waits for what, so two signs serve:
//
// - `await` and `then` both read a promise's `constructor`. A getter there shows that a call has a listener.
// - Work belongs to a strand: that of the call or timer whose answer was being handled when it began. A race ends its
//   strand, and abandons it if it leaves a loser. So whatever the loser goes on to do holds nothing.

/* exported installPending */

/**
 * @typedef {{isAbandoned: boolean}} Strand
 * @typedef {"call" | "reply" | "sleep" | "timeout" | "interval"} WorkKind
 * @typedef {{kind: WorkKind, name: string, site: Error, due: number, listeners: number, strand: Strand}} Work
 */

/** How long after the last statement a timer may be due, where it is unsure that the script needs it. */
const GRACE_MS = 2000;

function installPending() {
  const { all, any, race } = Promise;
  const { then } = Promise.prototype;
  const { now } = Date;

  /** @type {Set<Work>} */
  const opened = new Set();
  /** @type {WeakMap<object, Work>} */
  const works = new WeakMap();
  /**
   * The unsettled entrants of races, other than calls and sleeps, each with the strand that does its work.
   * @type {WeakMap<object, Strand>}
   */
  const entrants = new WeakMap();
  /** @type {Strand} */
  let strand = { isAbandoned: false };
  let isQuiet = false;
  /** @type {number | undefined} */
  let graceEnds;

  /** @param {object} promise */
  function listen(promise) {
    const work = works.get(promise);
    if (work) work.listeners++;
    if (work?.strand.isAbandoned) work.strand = strand;
    const home = entrants.get(promise);
    if (home) home.isAbandoned = false;
  }

  const sensor = {
    /** @this {object} */
    get() {
      if (!isQuiet) listen(this);
      return Promise;
    },
  };

  /** Adds handlers that do not count as listeners. @template T @param {() => T} attach */
  function quietly(attach) {
    const wasQuiet = isQuiet;
    isQuiet = true;
    try {
      return attach();
    } finally {
      isQuiet = wasQuiet;
    }
  }

  /** @param {Promise<unknown>} promise @param {Work} work */
  function watch(promise, work) {
    works.set(promise, work);
    Reflect.defineProperty(promise, "constructor", sensor);
    if (work.kind === "reply") {
      // A delegation with only a `catch` is still not awaited.
      const value = (/** @type {() => unknown} */ handler) => watch(quietly(() => promise.then(undefined, handler)), work);
      Reflect.defineProperty(promise, "catch", { value });
    }
    return promise;
  }

  /** Runs `all`, `any` or `race`, which listens only until it is decided. @param {Function} combine @param {object[]} inputs */
  async function decide(combine, inputs) {
    const decided = quietly(() => combine.call(Promise, inputs));
    for (const input of inputs) listen(input);
    try {
      return await decided;
    } finally {
      for (const input of inputs) {
        const work = works.get(input);
        if (work) work.listeners--;
      }
    }
  }

  /** @param {Function} combine @param {Iterable<object>} iterable */
  async function compete(combine, iterable) {
    const inputs = [...iterable];
    const { isAbandoned } = strand;
    for (const input of inputs) {
      if (!(input instanceof Promise) || works.has(input) || entrants.has(input)) continue;
      const forget = () => entrants.delete(input);
      quietly(() => then.call(input, forget, forget));
      entrants.set(input, strand);
      Reflect.defineProperty(input, "constructor", sensor);
    }
    const decided = decide(combine, inputs);
    strand = { isAbandoned };
    try {
      return await decided;
    } finally {
      for (const input of inputs) {
        const home = entrants.get(input);
        if (home) home.isAbandoned = true;
      }
      strand = { isAbandoned };
    }
  }

  Object.assign(Promise, {
    all: async (/** @type {Iterable<object>} */ inputs) => await decide(all, [...inputs]),
    any: (/** @type {Iterable<object>} */ inputs) => compete(any, inputs),
    race: (/** @type {Iterable<object>} */ inputs) => compete(race, inputs),
  });

  /** @param {Work} work @param {boolean} hasValue @param {number} soon */
  function holds(work, hasValue, soon) {
    if (work.strand.isAbandoned) return false;
    const isSoon = work.due <= soon;
    if (work.kind === "timeout" || work.kind === "interval") {
      // Within `new Promise`, a timeout is a sleep and an interval polls. Any other may be a watchdog, or go on for ever.
      const isAwaited = String(work.site.stack).includes("at Promise (native)");
      if (work.kind === "interval") return isAwaited && isSoon && !hasValue;
      return isAwaited ? isSoon || !hasValue : isSoon && !hasValue;
    }
    if (work.listeners === 0) return false;
    // A script that has given its result is not kept for what may take hours.
    if (work.kind === "sleep") return isSoon || !hasValue;
    return work.kind === "call" || !hasValue;
  }

  return {
    opened,
    watch,

    /** @param {unknown} promise */
    isWatched: (promise) => works.has(/** @type {object} */ (promise)),

    /** @param {WorkKind} kind @param {string} name @param {Error} site @returns {Work} */
    open(kind, name, site, delay = 0) {
      const work = { kind, name, site, due: now() + Math.max(delay, 1), listeners: 0, strand };
      opened.add(work);
      return work;
    },

    /** The call has ended or the timer is due, and what waited for it is about to run. @param {Work} work */
    resume(work, period = 0) {
      if (work.kind === "interval") {
        work.due = now() + Math.max(period, 1);
        strand = { isAbandoned: true };
      } else {
        opened.delete(work);
        strand = work.strand;
      }
    },

    /** @param {Work} work */
    cancel(work) {
      opened.delete(work);
      // Polling is over, and what it was for goes on.
      if (work.kind === "interval") strand = { isAbandoned: false };
    },

    /** It is first asked when the body has ended. @param {boolean} hasValue whether the body returned a value */
    holdsPass(hasValue) {
      graceEnds ??= now() + GRACE_MS;
      for (const work of opened) {
        if (holds(work, hasValue, graceEnds)) return true;
      }
      return false;
    },

    /** The timers that are still set, and the calls that code still waits for. */
    dropped: () => [...opened].filter(({ kind, listeners }) => listeners > 0 || (kind !== "call" && kind !== "reply")),

    /** Goes back to edition 0. The wrappers take more turns of the job queue, which would reorder a journal's calls. */
    revert: () => void Object.assign(Promise, { all, any, race }),
  };
}
