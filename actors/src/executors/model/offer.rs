//! The tools that a model is offered.

use std::collections::BTreeMap;

use rhizo_schemas::{Digest, fleet::Expose, text::clip};
use serde_json::json;

use crate::{
    calls::Work,
    catalog::{Catalog, Operation},
    ports::ToolSpec,
};

pub(super) const EXECUTE: &str = "execute";

/// Beside `execute`, more of the fleet's own tools than this are not offered directly.
const MAX_OWN_DIRECT: usize = 32;

/// The declarations of the fleet's own tools stand in the description of `execute` if they are no longer than this.
const MAX_INLINE_BYTES: usize = 8 * 1024;

/// What every provider allows in a tool's name.
const MAX_NAME_BYTES: usize = 64;

const TEACHING: &str = "\
Run JavaScript that calls operations. `code` is the body of an async function: `return` the JSON value that you want to see, \
and keep it small by filtering in code. Each run is fresh: no variable survives it, and there are no imports, `fetch` or Node APIs.
An operation takes one object and returns a promise; a name that is no identifier needs brackets: `m[\"a-b\"]({})`. \
Use Promise.all for independent calls. A failure rejects with an Error that has a `code`.
A failed run lists its calls, and those that ended ok have had their effect. Never blindly retry a write: \
if `may_have_run` is true, check first.
Quote or escape whatever you put into shell text, or pass `argv`, and check `exit_code`.";

const DISCOVERY: &str = "\
To discover other operations, return `await catalog.search({query})`, then `await catalog.describe({paths})` for their types.";

pub(super) struct Offer {
    pub(super) specs: Vec<ToolSpec>,
    pub(super) has_code: bool,
    /// The path behind each direct tool's name.
    pub(super) paths: BTreeMap<String, String>,
    pub(super) may_delegate: bool,
}

impl Offer {
    pub(super) async fn to(work: &Work) -> Self {
        let expose = work.profile.template.model.expose;
        let has_code = expose != Expose::Direct && work.env.engine.is_some();
        // With `execute`, no source is even started until a script runs.
        let catalog = work.catalog(|_| !has_code).await;
        let has_few = catalog.granted().filter(|operation| is_own(operation)).count() <= MAX_OWN_DIRECT;
        let is_direct = |operation: &&Operation| match expose {
            _ if !has_code => operation.module.id != "catalog",
            Expose::Code => false,
            _ => operation.is_built_in() || has_few && is_own(operation),
        };
        let direct: Vec<&Operation> = catalog.granted().filter(is_direct).collect();
        let (mut specs, mut paths) = (Vec::from_iter(has_code.then(|| execute(&catalog))), BTreeMap::new());
        for (Operation { path, tool, .. }, name) in direct.iter().zip(direct_names(&direct)) {
            paths.insert(name.clone(), path.clone());
            specs.push(ToolSpec { name, description: tool.description.clone(), schema: tool.input.json().clone() });
        }
        Self { specs, has_code, paths, may_delegate: catalog.authorise("mesh.delegate").is_ok() }
    }
}

fn is_own(operation: &Operation) -> bool {
    !operation.is_built_in() && !operation.module.foreign
}

/// The tools of MCP servers are never listed here, so the prompt does not grow with their number.
fn execute(catalog: &Catalog) -> ToolSpec {
    let own = catalog.declarations_of(is_own);
    let is_small = own.len() <= MAX_INLINE_BYTES;
    let mut description = format!("{TEACHING}\n");
    let others = catalog.modules().filter(|(module, _)| module.foreign || !is_small && !module.is_built_in());
    for (place, (module, _)) in others.enumerate() {
        if place == 0 {
            description += &format!("{DISCOVERY} They are under:\n");
        }
        let words = module.description.split_whitespace().collect::<Vec<_>>().join(" ");
        description += &format!("- {}{}{}\n", module.name, if words.is_empty() { "" } else { ": " }, clip(&words, 300));
    }
    description +=
        &format!("\n{}\n{}", catalog.declarations_of(Operation::is_built_in), if is_small { &own } else { "" });
    let schema = json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] });
    ToolSpec { name: EXECUTE.into(), description: description.trim_end().into(), schema }
}

/// `mesh_delegate` for `mesh.delegate`. Names that would be too long, or the same as another, end in a hash.
fn direct_names(operations: &[&Operation]) -> Vec<String> {
    let plain =
        |path: &str| path.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
    let mut uses = BTreeMap::<String, usize>::new();
    operations.iter().for_each(|operation| *uses.entry(plain(&operation.path)).or_default() += 1);
    let name = |operation: &&Operation| match plain(&operation.path) {
        name if name.len() <= MAX_NAME_BYTES && (uses[&name] == 1 || operation.is_built_in()) => name,
        name => format!("{name:.55}_{:.8}", Digest::of(&[operation.path.as_bytes()])),
    };
    operations.iter().map(name).collect()
}
