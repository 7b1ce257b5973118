#!/usr/bin/env python3
"""Fails if a folder of a crate is in an import cycle, or if the command line reaches past the public API."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = ["schemas", "actors/ledger", "actors", "simulations", "."]

Module = tuple[str, ...]

COMMENTS_AND_STRINGS = re.compile(r"""//[^\n]*|r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])\'""", re.DOTALL)
TOKEN = re.compile(r"\w+|::|\S")


def tokens_of(path: Path) -> list[str]:
    """The file's tokens, without comments, strings and the unit tests at its end."""
    code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", path.read_text())[0]
    code = re.sub(r"pub\(in [\w:]+\)", "pub", COMMENTS_AND_STRINGS.sub(" ", code))
    return TOKEN.findall(code)


def read_tree(tokens: list[str], at: int, start: Module) -> tuple[list[Module], int]:
    """Reads a path or a `use` tree such as `a::{b, c::d}`. Returns its paths, and where it ends."""
    if tokens[at] != "{":
        start += (tokens[at],)
        if tokens[at + 1] == "::":
            return read_tree(tokens, at + 2, start)
        return [start], at + (3 if tokens[at + 1] == "as" else 1)
    paths: list[Module] = []
    at += 1
    while tokens[at] != "}":
        inner, at = read_tree(tokens, at, start)
        paths += inner
        at += tokens[at] == ","
    return paths, at + 1


def paths_in(path: Path, module: Module) -> Iterator[Module]:
    """What the file names through `crate`, `super` or `self`, from the crate's top."""
    tokens = [*tokens_of(path), "", ""]
    at = 0
    while at < len(tokens) - 2:
        if tokens[at] not in ("crate", "super", "self") or tokens[at + 1] != "::":
            at += 1
            continue
        paths, at = read_tree(tokens, at, ())
        for found in paths:
            whole = module
            for part in found:
                if part == "crate":
                    whole = ()
                elif part == "super":
                    whole = whole[:-1]
                elif part != "self":
                    whole += (part,)
            yield whole


class Crate:
    """A crate's modules, and what each of them imports."""

    def __init__(self, folder: Path) -> None:
        self.files: dict[Module, Path] = {}
        for path in sorted((folder / "src").rglob("*.rs")):
            parts = path.relative_to(folder / "src").with_suffix("").parts
            if parts[-1] not in ("main", "tests"):
                self.files[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = path
        self.imports = {module: list(paths_in(path, module)) for module, path in self.files.items()}

    def is_folder(self, module: Module) -> bool:
        return self.files[module].name == "mod.rs"

    def home_of(self, path: Module) -> Module:
        """The module that defines an item, wherever it is re-exported."""
        depth = max(depth for depth in range(len(path) + 1) if path[:depth] in self.files)
        module, rest = path[:depth], path[depth:]
        for imported in self.imports[module]:
            if rest and imported[-1:] == rest[:1] and imported != (*module, rest[0]):
                return self.home_of(imported)
        return module

    def cycles(self) -> Iterator[str]:
        """Each cycle between neighbours that runs through a folder. Files of one folder may know each other."""
        arrows: dict[Module, dict[Module, Path]] = defaultdict(dict)
        for module, imports in self.imports.items():
            for home in map(self.home_of, imports):
                for depth in range(1, min(len(module), len(home)) + 1):
                    if module[:depth] != home[:depth]:
                        arrows[module[:depth]][home[:depth]] = self.files[module]
                        break
        for start in filter(self.is_folder, list(arrows)):
            routes = [[start]]
            seen = {start}
            for route in routes:
                if start in arrows[route[-1]]:
                    steps = zip(route, [*route[1:], start], strict=True)
                    yield "a cycle: " + ", ".join(f"{shown(arrows[a][b])} imports {'::'.join(b)}" for a, b in steps)
                    break
                routes += [[*route, step] for step in arrows[route[-1]] if step not in seen]
                seen.update(arrows[route[-1]])


def shown(path: Path) -> str:
    return str(path.relative_to(ROOT))


def past_the_api(crate: Crate) -> Iterator[str]:
    """What `cli` imports that is neither public nor among the names that `service` and `web` offer it."""
    declared = re.findall(r"^(pub )?mod (\w+)", crate.files[()].read_text(), re.MULTILINE)
    private = {name for is_public, name in declared if not is_public} - {"cli"}
    for module, path in crate.files.items():
        if module[:1] != ("cli",):
            continue
        for name in {"rhizo_actors", "rhizo_ledger", "rhizo_schemas", "rhizo_sim"} & set(tokens_of(path)):
            yield f"{shown(path)} imports {name}"
        for imported in crate.imports[module]:
            is_inner = len(imported) > 1 and imported[:2] in crate.files
            is_client = imported[0] in ("service", "web") and not is_inner
            is_public = imported[0] not in private and not is_inner
            if not (imported[0] == "cli" or is_client or is_public):
                yield f"{shown(path)} imports {'::'.join(imported)}, which is private"


def main() -> int:
    crates = {name: Crate(ROOT / name) for name in CRATES}
    problems = [problem for crate in crates.values() for problem in crate.cycles()]
    problems += past_the_api(crates["."])
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
