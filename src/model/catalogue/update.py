#!/usr/bin/env python3
"""Writes models.json from the price list in LiteLLM's newest release, or in the wheel given."""

import json
import re
import subprocess
import sys
import tempfile
import zipfile
from datetime import date
from pathlib import Path
from typing import Any

Facts = dict[str, Any]

PROVIDERS = ["anthropic", "deepseek", "gemini", "groq", "mistral", "openai", "openrouter", "xai"]
LEVELS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Changes that a provider has announced, and that the list does not hold.
GEMINI_FLASH_FROM_2027 = {
    "effective_at": "2027-01-01T00:00:00Z",
    "input_cost_per_token": 1.5e-6,
    "output_cost_per_token": 7.5e-6,
    "cache_read_input_token_cost": 0.15e-6,
}
ANNOUNCED: dict[str, Facts] = {
    f"gemini/gemini-{version}-flash": GEMINI_FLASH_FROM_2027 for version in ("3.6", "3.7", "3.8")
}


def rates(facts: Facts, tier: str = "") -> list[float]:
    """Dollars per million tokens of input, output, cache reads, cache writes and cache writes for an hour."""

    def rate(key: str, default: float) -> float:
        return float(facts.get(key + tier) or default)

    sent = rate("input_cost_per_token", 0)
    written = rate("cache_creation_input_token_cost", sent)
    all_rates = [
        sent,
        rate("output_cost_per_token", facts["output_cost_per_token"]),
        rate("cache_read_input_token_cost", sent),
        written,
        rate("cache_creation_input_token_cost_above_1hr", written),
    ]
    return [round(each * 1e6, 6) for each in all_rates]


def tariffs(facts: Facts) -> list[Facts]:
    """A price for short prompts, and one for each size above which a prompt costs more."""
    found: list[Facts] = [{"rates": rates(facts)}]
    tiers = (re.fullmatch(r"input_cost_per_token_above_(\d+)k_tokens", key) for key in facts)
    for thousands in sorted(int(tier[1]) for tier in tiers if tier):
        dearer = rates(facts, f"_above_{thousands}k_tokens")
        if dearer[0] > found[-1]["rates"][0]:
            found.append({"above": thousands * 1000, "rates": dearer})
    return found


def prices(model: str, facts: Facts) -> list[Facts]:
    found = tariffs(facts)
    changes = facts.get("scheduled_pricing", [])
    if not changes and model in ANNOUNCED and ANNOUNCED[model]["effective_at"] > date.today().isoformat():
        changes = [ANNOUNCED[model]]
    for change in changes:
        found += [{"from": change["effective_at"], **tariff} for tariff in tariffs({**facts, **change})]
    return found


def efforts(provider: str, facts: Facts) -> list[str] | None:
    """The levels of reasoning that a model takes, or None where the list does not say."""
    if not facts.get("supports_reasoning"):
        return []
    if "reasoning_effort_levels" in facts:
        return [level for level in LEVELS if level in facts["reasoning_effort_levels"]]
    if provider not in ("anthropic", "gemini", "openai"):
        return None
    usual = {"low", "medium", "high"}
    if provider == "anthropic" and not facts.get("thinking_always_on"):
        usual.add("none")
    return [level for level in LEVELS if facts.get(f"supports_{level}_reasoning_effort", level in usual)]


def entry(model: str, provider: str, facts: Facts) -> Facts:
    fields = {
        "window": facts["max_input_tokens"],
        "output": facts.get("max_output_tokens"),
        "images": facts.get("supports_vision") or None,
        "efforts": efforts(provider, facts),
        "thinks": facts.get("thinking_always_on") or facts.get("thinking_on_by_default") or None,
        "prices": prices(model, facts),
    }
    return {key: value for key, value in fields.items() if value is not None}


def catalogue(listed: dict[str, Facts]) -> dict[str, Facts]:
    """The models that an agent can use: those that converse, call tools and have a price."""
    models = {}
    for name, facts in listed.items():
        provider = facts.get("litellm_provider")
        needed = ("input_cost_per_token", "output_cost_per_token", "max_input_tokens")
        if provider not in PROVIDERS or facts.get("mode") not in ("chat", "responses") or name.startswith("ft:"):
            continue
        if facts.get("supports_function_calling") and all(key in facts for key in needed):
            model = f"{provider}/{name.removeprefix(provider + '/')}"
            if model == name or model not in models:
                models[model] = entry(model, provider, facts)
    return models


def write(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as files:
        models = catalogue(json.loads(files.read("litellm/model_prices_and_context_window_backup.json")))
    version = wheel.name.split("-")[1]
    lines = ",\n".join(f'"{model}": {json.dumps(models[model], separators=(",", ":"))}' for model in sorted(models))
    text = f'{{"source": "LiteLLM {version}", "date": "{date.today()}", "models": {{\n{lines}\n}}}}\n'
    Path(__file__).with_name("models.json").write_text(text)
    print(f"{len(models)} models, from LiteLLM {version}")


def main() -> None:
    if len(sys.argv) > 1:
        write(Path(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, "litellm"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        write(next(Path(folder).glob("*.whl")))


if __name__ == "__main__":
    main()
