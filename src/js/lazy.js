// Stands in for the globals and methods that few scripts use, and compiles each when it is first touched.

/* exported installLazy */

/** @param {(kind: string, label: string, text: string) => unknown} emit */
function installLazy(emit) {
  /** @typedef {Record<string, Function>} Exports */

  /** @type {Map<string, Exports>} */
  const loaded = new Map();
  /** @type {[object, string, unknown][]} */
  const replaced = [];

  /** @param {string} file @returns {Exports} */
  function load(file) {
    const exports = loaded.get(file) ?? /** @type {Function} */ (emit("load", file, ""))(emit, load);
    loaded.set(file, exports);
    return exports;
  }

  /** @param {string} file @param {string[]} names */
  function defineGlobals(file, names) {
    for (const name of names) {
      const set = (/** @type {unknown} */ value) => void Reflect.defineProperty(globalThis, name, { value, writable: true });
      Reflect.defineProperty(globalThis, name, { get: () => load(file)[name], set, configurable: true });
    }
  }

  /** QuickJS's own method ignores its locale and options. @param {object} prototype @param {string} name @param {string} by */
  function replaceMethod(prototype, name, by) {
    replaced.push([prototype, name, Reflect.get(prototype, name)]);
    /** @this {unknown} @param {unknown} first @param {unknown} second @param {unknown} third */
    function method(first, second, third) {
      return load("installLocale")[by](this, first, second, third);
    }
    Reflect.defineProperty(prototype, name, { value: method, writable: true, configurable: true });
  }

  defineGlobals("installGlobals", ["TextEncoder", "TextDecoder", "structuredClone"]);
  defineGlobals("installUrl", ["URL", "URLSearchParams"]);
  defineGlobals("installCrypto", ["crypto"]);
  defineGlobals("installLocale", ["Intl"]);
  replaceMethod(String.prototype, "localeCompare", "compare");
  replaceMethod(String.prototype, "toLocaleLowerCase", "lowerCase");
  replaceMethod(String.prototype, "toLocaleUpperCase", "upperCase");
  replaceMethod(Number.prototype, "toLocaleString", "number");
  replaceMethod(BigInt.prototype, "toLocaleString", "number");
  replaceMethod(Date.prototype, "toLocaleString", "dateAndTime");
  replaceMethod(Date.prototype, "toLocaleDateString", "date");
  replaceMethod(Date.prototype, "toLocaleTimeString", "time");
  replaceMethod(Array.prototype, "toLocaleString", "list");
  replaceMethod(Object.getPrototypeOf(Uint8Array.prototype), "toLocaleString", "list");

  return {
    /** Goes back to edition 0, whose scripts may have tested for a global or sorted by code point. */
    revert() {
      for (const name of ["URL", "URLSearchParams", "crypto", "Intl"]) Reflect.deleteProperty(globalThis, name);
      for (const [prototype, name, method] of replaced) Reflect.set(prototype, name, method);
    },
  };
}
