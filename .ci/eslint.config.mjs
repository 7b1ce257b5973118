import js from "@eslint/js";

export default [
  js.configs.recommended,
  { files: ["engine/*.js"], languageOptions: { sourceType: "script" } },
  { files: ["node/*.mjs"], languageOptions: { globals: { Buffer: "readonly", console: "readonly", process: "readonly", URL: "readonly" } } },
  // The type checker knows the globals of the script API and of the browser.
  { files: ["scripts/*.js", "page/*.js"], rules: { "no-undef": "off" } },
];
