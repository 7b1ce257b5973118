// The English order of text, in the manner of the Unicode Collation Algorithm: by letters, then accents, then case.

/* exported installCollation */

/** @param {(kind: string, label: string, text: string) => unknown} emit */
function installCollation(emit) {
  const CHARACTERS = "\t\n\v\f\r _-–—,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$£€0123456789abcdefghijklmnopqrstuvwxyz";
  const ACCENTS = "\u0301\u0300\u0306\u0302\u030c\u030a\u0308\u030b\u0303\u0307\u0327\u0328\u0304";
  /** A sort compares each text many times, so keys are kept, up to this many characters. */
  const MAX_CACHED = 1 << 21;

  const weights = new Map([...CHARACTERS].map((character, place) => [character, String.fromCharCode(place + 1)]));
  let hasWarned = false;

  /** The order of a character outside the table is a guess, and the log says so. @param {string} character */
  function guess(character) {
    if (!hasWarned) {
      hasWarned = true;
      emit("log", "", "[localeCompare knows ASCII and accented Latin letters; it put other characters after those, by code point]");
    }
    return `\uffff${character}`;
  }

  /** A longer number is larger. @param {string} digits */
  function numberWeight(digits) {
    const significant = digits.replace(/^0+/, "");
    return weights.get("0") + String.fromCharCode(significant.length + 1) + significant;
  }

  /**
   * Text whose plain order is the wanted one.
   * @param {string} text @param {boolean} numeric @param {string} sensitivity @param {boolean} upperFirst
   */
  function keyOf(text, numeric, sensitivity, upperFirst) {
    const decomposed = text.normalize("NFD");
    let letters = "";
    let accents = "";
    let cases = "";
    for (const unit of numeric ? (decomposed.match(/\d+|[^]/gu) ?? []) : decomposed) {
      const lower = unit.toLowerCase();
      const weight = numeric && unit[0] >= "0" && unit[0] <= "9" ? numberWeight(unit) : weights.get(lower);
      if (weight === undefined && ACCENTS.includes(unit)) {
        accents += String.fromCharCode(ACCENTS.indexOf(unit) + 2);
        continue;
      }
      letters += weight ?? guess(lower);
      accents += "\x01";
      cases += (lower !== unit) === upperFirst ? "\x01" : "\x02";
    }
    if (sensitivity === "base") return letters;
    if (sensitivity === "accent") return `${letters}\0${accents}`;
    return sensitivity === "case" ? `${letters}\0${cases}` : `${letters}\0${accents}\0${cases}`;
  }

  return {
    /** @param {boolean} numeric @param {string} sensitivity @param {boolean} upperFirst */
    comparer(numeric, sensitivity, upperFirst) {
      /** @type {Map<string, string>} */
      const keys = new Map();
      let cached = 0;
      /** @param {string} text */
      function cachedKey(text) {
        let key = keys.get(text);
        if (key !== undefined) return key;
        if (cached > MAX_CACHED) {
          keys.clear();
          cached = 0;
        }
        key = keyOf(text, numeric, sensitivity, upperFirst);
        keys.set(text, key);
        cached += text.length + 16;
        return key;
      }
      return (/** @type {unknown} */ a, /** @type {unknown} */ b) => {
        const first = cachedKey(`${a}`);
        const second = cachedKey(`${b}`);
        if (first === second) return 0;
        return first < second ? -1 : 1;
      };
    },
  };
}
