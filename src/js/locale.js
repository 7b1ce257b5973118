// The `toLocale…` methods, `localeCompare` and `Intl`, for American English in UTC.
// Any other locale or option is an error that names it: an answer that ignored it would look right and be wrong.

/// <reference path="collation.js" />

/* exported installLocale */

/**
 * @param {unknown} _emit
 * @param {(file: string) => unknown} load
 */
function installLocale(_emit, load) {
  /** @typedef {Record<string, unknown> | undefined} Options */

  const AMERICAN = /^en(-US)?$/i;
  /** These differ in dates and numbers, but not in order or case. */
  const ENGLISH = /^en(-[a-z]{2})?$/i;
  const DIGITS = Array.from({ length: 21 }, (_, count) => count);
  /** @type {Record<string, string>} */
  const CURRENCIES = { USD: "$", EUR: "€", GBP: "£" };

  /** @param {unknown} locales @param {RegExp} supported */
  function checkLocale(locales, supported) {
    const locale = Array.isArray(locales) ? locales[0] : locales;
    if (locale === undefined || locale === "default" || supported.test(`${locale}`)) return;
    throw new RangeError(`the locale \`${locale}\` is not supported; only en-US is`);
  }

  /** @param {Options} options @param {Record<string, unknown[]>} supported the values of each option */
  function checkOptions(options, supported) {
    for (const [name, value] of Object.entries(options ?? {})) {
      if (value === undefined) continue;
      if (!Object.hasOwn(supported, name)) {
        throw new RangeError(`the option \`${name}\` is not supported; these are: ${Object.keys(supported).join(", ")}`);
      }
      if (!supported[name].includes(value)) {
        throw new RangeError(`the option \`${name}\` cannot be ${JSON.stringify(value)} here, only ${supported[name].join(", ")}`);
      }
    }
  }

  /** @param {unknown} [locales] @param {Options} [options] */
  function comparer(locales, options) {
    checkLocale(locales, ENGLISH);
    checkOptions(options, {
      numeric: [true, false],
      sensitivity: ["base", "accent", "case", "variant"],
      caseFirst: ["upper", "lower", "false"],
      ignorePunctuation: [false],
      usage: ["sort"],
    });
    const collation = /** @type {ReturnType<typeof installCollation>} */ (load("installCollation"));
    return collation.comparer(options?.numeric === true, `${options?.sensitivity ?? "variant"}`, options?.caseFirst === "upper");
  }

  /**
   * The digits of `size` times ten to the `power`, as a whole number.
   * It rounds the shortest decimal form, half up, so 1.005 gives 1.01 where `toFixed` gives 1.00.
   * @param {number | bigint} size @param {number} power
   */
  function scaled(size, power) {
    const [mantissa, exponent = "0"] = String(size).split("e");
    const [whole, fraction = ""] = mantissa.split(".");
    const digits = BigInt(whole + fraction);
    const shift = Number(exponent) - fraction.length + power;
    if (shift >= 0) return String(digits * 10n ** BigInt(shift));
    const unit = 10n ** BigInt(-shift);
    return String((digits + unit / 2n) / unit);
  }

  /** @param {unknown} [locales] @param {Options} [options] */
  function numberFormatter(locales, options) {
    checkLocale(locales, AMERICAN);
    checkOptions(options, {
      style: ["decimal", "percent", "currency"],
      currency: Object.keys(CURRENCIES),
      useGrouping: [true, false],
      minimumFractionDigits: DIGITS,
      maximumFractionDigits: DIGITS,
    });
    const { style, currency, useGrouping, minimumFractionDigits, maximumFractionDigits } = options ?? {};
    if (style === "currency" && currency === undefined) throw new TypeError("the style `currency` needs the option `currency`");
    const usualLeast = style === "currency" ? 2 : 0;
    const usualMost = style === "currency" || style === "percent" ? usualLeast : 3;
    const least = Number(minimumFractionDigits ?? Math.min(usualLeast, Number(maximumFractionDigits ?? usualLeast)));
    const most = Number(maximumFractionDigits ?? Math.max(usualMost, least));
    if (least > most) throw new RangeError("the option `minimumFractionDigits` is over `maximumFractionDigits`");

    /** @param {number | bigint} size */
    function digitsOf(size) {
      if (size === Infinity) return "∞";
      if (Number.isNaN(size)) return "NaN";
      const digits = scaled(size, most + (style === "percent" ? 2 : 0)).padStart(most + 1, "0");
      const whole = digits.slice(0, digits.length - most);
      const fraction = digits.slice(whole.length).replace(/0+$/, "").padEnd(least, "0");
      return (useGrouping === false ? whole : whole.replace(/\B(?=(\d{3})+$)/g, ",")) + (fraction && `.${fraction}`);
    }

    return (/** @type {unknown} */ given) => {
      const value = typeof given === "bigint" ? given : Number(given);
      const isNegative = value < 0 || Object.is(value, -0);
      const symbol = style === "currency" ? CURRENCIES[`${currency}`] : "";
      return `${isNegative ? "-" : ""}${symbol}${digitsOf(isNegative ? -value : value)}${style === "percent" ? "%" : ""}`;
    };
  }

  /** @param {Date} date */
  function dayOf(date) {
    const year = date.getUTCFullYear();
    // The year before 1 is 1 BC.
    return `${date.getUTCMonth() + 1}/${date.getUTCDate()}/${year > 0 ? year : 1 - year}`;
  }

  /** @param {Date} date */
  function timeOf(date) {
    const hour = date.getUTCHours();
    const rest = [date.getUTCMinutes(), date.getUTCSeconds()].map((part) => String(part).padStart(2, "0"));
    return `${hour % 12 || 12}:${rest.join(":")} ${hour < 12 ? "AM" : "PM"}`;
  }

  /** @param {((date: Date) => string)[]} parts @param {unknown} locales @param {Options} options */
  function dateFormatter(parts, locales, options) {
    checkLocale(locales, AMERICAN);
    checkOptions(options, { timeZone: ["UTC", "utc", "Etc/UTC", "GMT"], hour12: [true] });
    return (/** @type {Date | number} */ when = Date.now()) => {
      const date = new Date(when);
      return Number.isNaN(date.getTime()) ? "Invalid Date" : parts.map((part) => part(date)).join(", ");
    };
  }

  // Functions and not classes, since each may be called with or without `new`.
  /** @param {unknown} [locales] @param {Options} [options] */
  function Collator(locales, options) {
    return { compare: comparer(locales, options) };
  }

  /** @param {unknown} [locales] @param {Options} [options] */
  function NumberFormat(locales, options) {
    return { format: numberFormatter(locales, options) };
  }

  /** @param {unknown} [locales] @param {Options} [options] */
  function DateTimeFormat(locales, options) {
    return { format: dateFormatter([dayOf], locales, options), resolvedOptions: () => ({ locale: "en-US", timeZone: "UTC" }) };
  }

  const Intl = { Collator, NumberFormat, DateTimeFormat };
  for (const name of ["DisplayNames", "DurationFormat", "ListFormat", "Locale", "PluralRules", "RelativeTimeFormat", "Segmenter"]) {
    Reflect.set(Intl, name, function () {
      throw new TypeError(`\`Intl.${name}\` is not supported; Collator, NumberFormat and DateTimeFormat are`);
    });
  }

  /**
   * A sort asks for the same comparer each time.
   * @type {{setting: string, compare: ReturnType<typeof comparer>} | undefined}
   */
  let latest;

  return {
    Intl,

    /** @param {string} text @param {unknown} other @param {unknown} locales @param {Options} options */
    compare(text, other, locales, options) {
      const setting = locales === undefined && options === undefined ? "" : `${locales} ${JSON.stringify(options)}`;
      if (latest?.setting !== setting) latest = { setting, compare: comparer(locales, options) };
      return latest.compare(text, other);
    },

    /** @param {string} text @param {unknown} locales */
    lowerCase(text, locales) {
      checkLocale(locales, ENGLISH);
      return `${text}`.toLowerCase();
    },

    /** @param {string} text @param {unknown} locales */
    upperCase(text, locales) {
      checkLocale(locales, ENGLISH);
      return `${text}`.toUpperCase();
    },

    /** @param {number | bigint} value @param {unknown} locales @param {Options} options */
    number: (value, locales, options) => numberFormatter(locales, options)(value),

    /** @param {Date} date @param {unknown} locales @param {Options} options */
    date: (date, locales, options) => dateFormatter([dayOf], locales, options)(date),

    /** @param {Date} date @param {unknown} locales @param {Options} options */
    time: (date, locales, options) => dateFormatter([timeOf], locales, options)(date),

    /** @param {Date} date @param {unknown} locales @param {Options} options */
    dateAndTime: (date, locales, options) => dateFormatter([dayOf, timeOf], locales, options)(date),

    /** @param {ArrayLike<{toLocaleString: Function} | null>} items @param {unknown} locales @param {Options} options */
    list: (items, locales, options) => Array.from(items, (item) => item?.toLocaleString(locales, options) ?? "").join(","),
  };
}
