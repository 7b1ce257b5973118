//! What modules and their tools may be called, and what else would keep them from working together.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{Name, fleet::BUILT_IN_MODULES, text::suggest};

use super::{Flaw, Module};
use crate::schema::typescript::is_identifier;

/// JavaScript's own words, and the globals that a script already has.
const TAKEN: &str = "arguments async await break case catch class const continue debugger default delete do else enum \
    eval export extends false finally for function if implements import in instanceof interface let new null package \
    private protected public return static super switch this throw true try typeof undefined var void while with yield \
    atob btoa clearInterval clearTimeout console decodeURI decodeURIComponent encodeURI encodeURIComponent escape \
    globalThis isFinite isNaN parseFloat parseInt performance queueMicrotask setInterval setTimeout sleep \
    structuredClone task unescape __proto__ Array ArrayBuffer BigInt Boolean Date Error Function Infinity Int32Array \
    Iterator JSON Map Math NaN Number Object Promise Proxy RangeError Reflect RegExp Set String Symbol TextDecoder \
    TextEncoder TypeError Uint8Array WeakMap WeakSet";

/// Whether a module can be a script's global of this name.
pub fn is_free_global(name: &str) -> bool {
    is_identifier(name) && !BUILT_IN_MODULES.contains(&name) && TAKEN.split_whitespace().all(|taken| taken != name)
}

fn is_dotted_name(name: &str) -> bool {
    name.split('.').all(|part| part.parse::<Name>().is_ok())
}

/// Finds the first thing wrong with a fleet's own modules.
pub(crate) fn check(modules: &[&Module]) -> Result<(), Flaw> {
    let mut paths = BTreeMap::new();
    for (place, module) in modules.iter().enumerate() {
        check_module(module, &modules[..place], modules)?;
        for tool in &module.tools {
            let path = module.path_of(tool);
            let flaw = |message: &str| Err(Flaw::at(&["tools", path.trim_end_matches('.')], message));
            if !module.foreign && !is_dotted_name(&tool.name) {
                return flaw("name a tool `module.operation`, in letters, digits, `-` and `_`");
            }
            if let Some(problem) = tool.schema_problem() {
                return flaw(&problem);
            }
            if paths.insert(path.clone(), module.foreign).is_some() {
                return flaw("two tools have this name; rename one");
            }
        }
    }
    let own = paths.iter().filter(|(_, foreign)| !**foreign).map(|(path, _)| path.as_str());
    let above = own.flat_map(namespaces);
    let named = modules.iter().flat_map(|module| namespaces(&module.name).chain([module.name.as_str()]));
    match above.chain(named).collect::<BTreeSet<_>>().into_iter().find(|namespace| paths.contains_key(*namespace)) {
        Some(both) => Err(Flaw::at(&["tools", both], "this is both an operation and a namespace; rename one")),
        None => Ok(()),
    }
}

/// `a` and `a.b`, of `a.b.c`.
fn namespaces(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(at, _)| &path[..at])
}

fn check_module(module: &Module, earlier: &[&Module], all: &[&Module]) -> Result<(), Flaw> {
    let flaw = |message: &str| Err(Flaw::at(&["modules", &module.id], message));
    if let Err(error) = module.id.parse::<Name>() {
        return flaw(&error.message);
    }
    if BUILT_IN_MODULES.iter().any(|built_in| [&module.id, module.global()].contains(built_in)) {
        return flaw("that module is built in; choose another name");
    }
    if !is_dotted_name(&module.name) || !is_free_global(module.global()) {
        let name = &module.name;
        return flaw(&format!(
            "a script cannot use `{name}` as a name; choose one of letters, digits and `_` that it lacks"
        ));
    }
    let overlaps = |a: &Module, b: &Module| a.name == b.name || a.foreign && a.holds(&b.name).is_some();
    if let Some(other) =
        earlier.iter().find(|other| other.id == module.id || overlaps(other, module) || overlaps(module, other))
    {
        return flaw(&format!("the module `{}` has the same id or name; rename one", other.id));
    }
    let owners = all.iter().filter(|other| other.shared_grant.is_none()).map(|other| other.id.as_str());
    let owners: Vec<&str> = BUILT_IN_MODULES.into_iter().filter(|id| *id != "images").chain(owners).collect();
    match module.shared_grant.as_deref().filter(|id| !owners.contains(id)) {
        Some(id) => flaw(&format!("no module `{id}` has a grant of its own to share; {}", suggest(id, owners))),
        None => Ok(()),
    }
}
