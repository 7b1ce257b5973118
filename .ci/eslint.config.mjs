import js from "@eslint/js";
import typescript from "typescript-eslint";

const OF_NODE = ["Buffer", "console", "fetch", "performance", "process", "setTimeout", "URL"];

export default [
  js.configs.recommended,
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["clients/*.mts"] })),
  { files: ["engine/*.js"], languageOptions: { sourceType: "script" } },
  { files: ["node/*.mjs"], languageOptions: { globals: Object.fromEntries(OF_NODE.map((name) => [name, "readonly"])) } },
  // The type checker knows the globals of the script API, of extensions and of the browser.
  { files: ["scripts/*.js", "page/*.js", "extensions/*.js"], rules: { "no-undef": "off" } },
];
