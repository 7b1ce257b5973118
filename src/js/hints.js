// Words for a script's author: why it may have failed, and what it left undone.

/// <reference path="pending.js" />

/* exported installHints */

/**
 * @param {(value: unknown) => string} show
 * @param {(error: unknown, words: string) => string} lineOf
 */
function installHints(show, lineOf) {
  const MAX_NAMED = 5;

  /** @template T @param {T[]} items @param {(item: T) => string} describe */
  function list(items, describe) {
    const named = items.slice(0, MAX_NAMED).map(describe).join("; ");
    return items.length > MAX_NAMED ? `${named}; and ${items.length - MAX_NAMED} more` : named;
  }

  /** @param {string} name a pattern for the whole identifier, and not a property of that name */
  const word = (name) => `(?<![\\w$.])${name.replaceAll("$", "\\$")}(?![\\w$])`;

  /** @param {Work} work */
  function describeWork({ kind, name, site }) {
    if (kind === "call" || kind === "reply") return `the code that waits for \`${name}\`${lineOf(site, "called at line")}`;
    return `${kind === "interval" ? "an" : "a"} ${kind} that was still pending${lineOf(site, "set at line")}`;
  }

  /** @param {Error} error @param {string} script @param {string[]} modules */
  function hiddenName(error, script, modules) {
    const early = /^([\w$]+) is not initialized$/.exec(error.message);
    if (early) return Object.hasOwn(globalThis, early[1]) ? early[1] : undefined;
    if (!/^not a function|^cannot read property/.test(error.message)) return undefined;
    const number = Number(/<input>:(\d+)/.exec(String(error.stack))?.[1]);
    const line = script.split("\n")[number - 1] ?? "";
    return modules.find((name) => {
      const declared = new RegExp(`\\b(?:const|let|var)\\s+(?:[{[][^=;]*)?${word(name)}|${word(name)}[\\w$\\s,]*\\)?\\s*=>|\\bfunction\\b[^)]*${word(name)}`);
      const method = new RegExp(`${word(name)}\\.(\\w+)\\(`).exec(line)?.[1];
      // `files.map(…)` means the variable, and failed for another reason.
      return method !== undefined && !(method in Array.prototype) && !(method in String.prototype) && declared.test(script);
    });
  }

  return {
    /** The end of an error's message, if a variable hides a global. @param {Error} error @param {string} script @param {string[]} modules */
    hidden(error, script, modules) {
      const name = hiddenName(error, script, modules);
      if (name === undefined) return "";
      return `; a variable hides the ${modules.includes(name) ? "module" : "global"} \`${name}\`, so rename the variable`;
    },

    /** @param {unknown[]} errors */
    uncaught: (errors) => `[failed, and not awaited or caught: ${list(errors, (error) => show(error) + lineOf(error, "line"))}]`,

    /** @param {Work[]} works */
    dropped: (works) => `[left undone when the pass ended: ${list(works, describeWork)}]`,

    /** Names the functions that occur only where they are declared. @param {string} script @param {boolean} madeCalls */
    uncalled(script, madeCalls) {
      const code = script.replace(/(?<=^|\s)(?:\/\/.*|\/\*[^]*?\*\/)/g, "");
      const declarations = /(?:^|[;}])[ \t]*(?:(?:async\s+)?function\s+([\w$]+)|(?:const|let|var)\s+([\w$]+)\s*=\s*(?:async\b|function\b|\(\)\s*=>))/gm;
      const lines = [];
      for (const found of code.matchAll(declarations).take(50)) {
        const name = found[1] ?? found[2];
        // In a script that did something, a spare helper is no news.
        if (madeCalls && name !== "main") continue;
        const uses = code.match(new RegExp(`(?<!["'/])${word(name)}`, "g")) ?? [];
        if (uses.length === 1) lines.push(`[\`${name}\` is declared and never called; end the script with \`return ${name}()\`]`);
      }
      return lines.slice(0, MAX_NAMED);
    },
  };
}
