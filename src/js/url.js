// `URL` and `URLSearchParams`. The host parses addresses, in url.rs.

/* exported installUrl */

/**
 * @param {(kind: string, label: string, text: string) => unknown} emit
 * @param {(file: string) => Record<string, unknown>} load
 */
function installUrl(emit, load) {
  /** @typedef {Record<string, string>} Parts */

  /** @param {unknown} value */
  const toText = (value) => `${value}`.toWellFormed();

  /** @param {string} text */
  function encode(text) {
    const escaped = encodeURIComponent(text).replace(/[!'()~]/g, (found) => `%${found.charCodeAt(0).toString(16).toUpperCase()}`);
    return escaped.replaceAll("%20", "+");
  }

  /** @param {string} escapes a run of `%XX` */
  function decodeBytes(escapes) {
    try {
      return decodeURIComponent(escapes);
    } catch {
      // Bytes that are not UTF-8 become U+FFFD.
      const Decoder = /** @type {new () => {decode: (bytes: Uint8Array) => string}} */ (load("installGlobals").TextDecoder);
      return new Decoder().decode(Uint8Array.from(escapes.slice(1).split("%"), (hex) => parseInt(hex, 16)));
    }
  }

  /** @param {string} text */
  const decode = (text) => text.replaceAll("+", " ").replace(/(?:%[0-9a-f]{2})+/gi, decodeBytes);

  /** @param {string} query @returns {string[][]} */
  function parseQuery(query) {
    const fields = query.replace(/^\?/, "").split("&").filter((field) => field !== "");
    return fields.map((field) => {
      const [name, ...rest] = field.split("=");
      return [decode(name), decode(rest.join("="))];
    });
  }

  /** @type {(params: URLSearchParams, query: string, onChange: (query: string) => void) => void} */
  let link;

  class URLSearchParams {
    /** @type {string[][]} */
    #pairs;
    /** @type {((query: string) => void) | undefined} */
    #onChange;

    static {
      link = (params, query, onChange) => {
        params.#pairs = parseQuery(query);
        params.#onChange = onChange;
      };
    }

    /** @param {unknown} [init] a query, pairs, or an object */
    constructor(init) {
      if (typeof init !== "object" || init === null) {
        this.#pairs = parseQuery(toText(init ?? ""));
        return;
      }
      const pairs = Symbol.iterator in init ? [.../** @type {Iterable<unknown[]>} */ (init)] : Object.entries(init);
      this.#pairs = pairs.map((pair) => [...pair].map(toText));
      if (this.#pairs.some((pair) => pair.length !== 2)) throw new TypeError("each pair must be a name and a value");
    }

    #changed() {
      this.#onChange?.(this.toString());
    }

    /** @param {unknown} name @param {unknown} [value] @returns {(pair: string[]) => boolean} */
    #matching(name, value) {
      const wanted = toText(name);
      return (pair) => pair[0] === wanted && (value === undefined || pair[1] === toText(value));
    }

    get size() {
      return this.#pairs.length;
    }

    /** @param {unknown} name */
    get(name) {
      return this.#pairs.find(this.#matching(name))?.[1] ?? null;
    }

    /** @param {unknown} name */
    getAll(name) {
      return this.#pairs.filter(this.#matching(name)).map((pair) => pair[1]);
    }

    /** @param {unknown} name @param {unknown} [value] */
    has(name, value) {
      return this.#pairs.some(this.#matching(name, value));
    }

    /** @param {unknown} name @param {unknown} value */
    append(name, value) {
      this.#pairs.push([toText(name), toText(value)]);
      this.#changed();
    }

    /** @param {unknown} name @param {unknown} value */
    set(name, value) {
      const matches = this.#matching(name);
      const first = this.#pairs.findIndex(matches);
      this.#pairs = this.#pairs.filter((pair) => !matches(pair));
      this.#pairs.splice(first < 0 ? this.#pairs.length : first, 0, [toText(name), toText(value)]);
      this.#changed();
    }

    /** @param {unknown} name @param {unknown} [value] */
    delete(name, value) {
      const matches = this.#matching(name, value);
      this.#pairs = this.#pairs.filter((pair) => !matches(pair));
      this.#changed();
    }

    sort() {
      this.#pairs.sort(([a], [b]) => Number(a > b) - Number(a < b));
      this.#changed();
    }

    /** @param {(value: string, name: string, params: URLSearchParams) => void} callback @param {unknown} [self] */
    forEach(callback, self) {
      for (const [name, value] of this) callback.call(self, value, name, this);
    }

    *entries() {
      // By place, since the pairs may change meanwhile.
      for (let place = 0; place < this.#pairs.length; place++) yield [...this.#pairs[place]];
    }

    *keys() {
      for (const [name] of this) yield name;
    }

    *values() {
      for (const [, value] of this) yield value;
    }

    [Symbol.iterator]() {
      return this.entries();
    }

    toString() {
      return this.#pairs.map((pair) => pair.map(encode).join("=")).join("&");
    }

    /** Not in the standard. Without it, a log or a result would show `{}`. */
    toJSON() {
      return this.toString();
    }
  }

  /** @param {string} part @param {unknown} address @param {unknown} value @returns {Parts} */
  function ask(part, address, value) {
    const text = toText(value);
    const answer = JSON.parse(String(emit("url", part, JSON.stringify([address === undefined ? null : toText(address), text]))));
    // The address is left out, since part of it could be part of a secret.
    if (typeof answer === "string") throw new TypeError(`Invalid URL: ${answer}`);
    return answer;
  }

  class URL {
    /** @type {Parts} */
    #parts;
    /** @type {URLSearchParams | undefined} */
    #params;

    static {
      for (const part of ["href", "protocol", "username", "password", "host", "hostname", "port", "pathname", "search", "hash"]) {
        Object.defineProperty(this.prototype, part, {
          /** @this {URL} */
          get() {
            return this.#parts[part];
          },
          /** @this {URL} @param {unknown} value */
          set(value) {
            this.#parts = ask(part, part === "href" ? undefined : this.#parts.href, value);
            if (this.#params) this.#link(this.#params);
          },
          enumerable: true,
          configurable: true,
        });
      }
    }

    /** @param {unknown} address @param {unknown} [base] */
    constructor(address, base) {
      this.#parts = ask("href", base, address);
    }

    /** @param {unknown} address @param {unknown} [base] */
    static parse(address, base) {
      try {
        return new URL(address, base);
      } catch {
        return null;
      }
    }

    /** @param {unknown} address @param {unknown} [base] */
    static canParse(address, base) {
      return URL.parse(address, base) !== null;
    }

    /** @param {URLSearchParams} params */
    #link(params) {
      link(params, this.#parts.search, (query) => {
        this.#parts = ask("search", this.#parts.href, query);
      });
    }

    get origin() {
      return this.#parts.origin;
    }

    get searchParams() {
      if (!this.#params) {
        this.#params = new URLSearchParams();
        this.#link(this.#params);
      }
      return this.#params;
    }

    toString() {
      return this.#parts.href;
    }

    toJSON() {
      return this.#parts.href;
    }
  }

  return { URL, URLSearchParams };
}
