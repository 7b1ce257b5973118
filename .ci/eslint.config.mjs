import js from "@eslint/js";

export default [
  js.configs.recommended,
  { files: ["engine/*.js"], languageOptions: { sourceType: "script" } },
  { files: ["node/*.mjs"], languageOptions: { globals: { Buffer: "readonly", console: "readonly", process: "readonly" } } },
  // The type checker knows the script API's globals.
  { files: ["scripts/*.js"], rules: { "no-undef": "off" } },
];
