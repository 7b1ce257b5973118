// Web globals that scripts commonly use and QuickJS lacks.

/* exported installGlobals */

function installGlobals() {
  class TextEncoder {
    encoding = "utf-8";

    /** @param {string} [text] */
    encode(text = "") {
      return Uint8Array.from(unescape(encodeURIComponent(String(text).toWellFormed())), (byte) => byte.charCodeAt(0));
    }
  }

  class TextDecoder {
    encoding = "utf-8";

    /** @param {string} [encoding] */
    constructor(encoding = "utf-8") {
      if (!/^utf-?8$/i.test(encoding)) throw new RangeError("only UTF-8 can be decoded");
    }

    /** @param {ArrayBuffer | ArrayBufferView} [data] */
    decode(data = new ArrayBuffer(0)) {
      const bytes = ArrayBuffer.isView(data) ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength) : new Uint8Array(data);
      const raw = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
      return raw.replace(/[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{1,2}|[\xf0-\xf4][\x80-\xbf]{1,3}|[\x80-\xff]/g, (sequence) => {
        try {
          return decodeURIComponent(escape(sequence));
        } catch {
          return "\ufffd";
        }
      });
    }
  }

  /**
   * @param {unknown} value
   * @param {Map<unknown, unknown>} seen
   * @returns {unknown}
   */
  function clone(value, seen) {
    if (typeof value === "function" || typeof value === "symbol") throw new TypeError(`a ${typeof value} cannot be cloned`);
    if (typeof value !== "object" || value === null) return value;
    if (seen.has(value)) return seen.get(value);
    if (value instanceof Date) return new Date(value);
    if (value instanceof RegExp) return new RegExp(value);
    if (value instanceof ArrayBuffer || ArrayBuffer.isView(value)) return /** @type {Uint8Array} */ (value).slice(0);
    const copy = value instanceof Map ? new Map() : value instanceof Set ? new Set() : Array.isArray(value) ? [] : {};
    seen.set(value, copy);
    if (value instanceof Map && copy instanceof Map) value.forEach((item, key) => copy.set(clone(key, seen), clone(item, seen)));
    else if (value instanceof Set && copy instanceof Set) value.forEach((item) => copy.add(clone(item, seen)));
    else for (const [key, item] of Object.entries(value)) Reflect.set(copy, key, clone(item, seen));
    return copy;
  }

  return { TextEncoder, TextDecoder, structuredClone: (/** @type {unknown} */ value) => clone(value, new Map()) };
}
