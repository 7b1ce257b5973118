// `crypto`'s random values. They follow from the pass's seed, so that a replay draws the same.

/* exported installCrypto */

/** @param {(kind: string, label: string, text: string) => unknown} emit */
function installCrypto(emit) {
  const MAX_BYTES = 65536;

  /** 32 bytes, in hexadecimal. */
  const draw = () => String(emit("random", "", ""));

  const crypto = {
    /** A UUID of version 4. */
    randomUUID() {
      const hex = draw();
      const variant = "89ab"[parseInt(hex[16], 16) % 4];
      return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-4${hex.slice(13, 16)}-${variant}${hex.slice(17, 20)}-${hex.slice(20, 32)}`;
    },

    /** @param {ArrayBufferView} array */
    getRandomValues(array) {
      if (!ArrayBuffer.isView(array) || !/Int|Uint/.test(Object.prototype.toString.call(array))) {
        throw new TypeError("getRandomValues needs a typed array of integers");
      }
      if (array.byteLength > MAX_BYTES) throw new RangeError(`getRandomValues fills at most ${MAX_BYTES} bytes`);
      const bytes = new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
      let hex = "";
      for (let place = 0; place < bytes.length; place++) {
        if (hex === "") hex = draw();
        bytes[place] = parseInt(hex.slice(0, 2), 16);
        hex = hex.slice(2);
      }
      return array;
    },
  };
  const subtle = () => {
    throw new TypeError("`crypto.subtle` is not supported; `crypto` has only randomUUID and getRandomValues");
  };
  return { crypto: Object.defineProperty(crypto, "subtle", { get: subtle }) };
}
