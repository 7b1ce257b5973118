import js from "@eslint/js";

export default [
  js.configs.recommended,
  { files: ["engine/*.js"], languageOptions: { sourceType: "script" } },
  // The type checker knows the script API's globals.
  { files: ["scripts/*.js"], rules: { "no-undef": "off" } },
];
