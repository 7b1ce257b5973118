//! The tools that a model is offered.

use std::collections::BTreeMap;

use rhizo_schemas::{Digest, fleet::Expose, text::clip};
use serde_json::{Map, Value, json};

use crate::{
    catalog::{Catalog, Operation},
    fleet::Module,
    ports::ToolSpec,
    session::Session,
};

pub(super) const EXECUTE: &str = "execute";

/// Beside `execute`, more of the fleet's own tools than this are not offered directly.
const MAX_OWN_DIRECT: usize = 32;

/// The declarations of the fleet's own tools stand in the description of `execute` if they are no longer than this.
const MAX_INLINE_BYTES: usize = 8 * 1024;

/// What every provider allows in a tool's name.
const MAX_NAME_BYTES: usize = 64;

const TEACHING: &str = "\
Run JavaScript that calls operations, to loop or filter without reading every result. `code` is the body of an async \
function: `return` the small JSON value that you want to see. No variable survives a run, and there are no imports, `fetch` \
or Node APIs.
An operation takes one object and returns a promise; a name that is no identifier needs brackets: `m[\"a-b\"]({})`. \
Use Promise.all for independent calls. A failure rejects with an Error that has a `code`.
A failed run lists its calls, and those that ended ok have had their effect. If `may_have_run` is true, check before you \
repeat a write.";

const QUOTING: &str = "Quote or escape whatever you put into shell text, or pass `argv`, and check `exit_code`.";

const SAME_TOOLS: &str = "\
Your other tools are its operations, with the same input: `a_b` is `a.b({…})`. In a script they return objects:";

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
    pub(super) async fn to(session: &Session) -> Self {
        let expose = session.profile.template.model.expose;
        let has_code = expose != Expose::Direct && session.env.ports.engine.is_some();
        // With `execute`, no source is even started until a script runs.
        let catalog = session.catalog(|_| !has_code).await;
        let has_few = catalog.granted().filter(|operation| is_own(operation)).count() <= MAX_OWN_DIRECT;
        let is_direct = |operation: &Operation| match expose {
            _ if !has_code => true,
            Expose::Code => false,
            _ => operation.is_built_in() || has_few && is_own(operation),
        };
        let own_declarations = catalog.declarations_of(|operation| is_own(operation) && !is_direct(operation));
        let declares_own = own_declarations.len() <= MAX_INLINE_BYTES;
        let modules = catalog.modules().map(|(module, _)| module);
        let to_discover: Vec<&Module> =
            modules.filter(|module| has_code && (module.foreign || !declares_own && !module.is_built_in())).collect();
        let may_delegate = catalog.authorise("mesh.delegate").is_ok() && !session.profile.authority.is_alone();
        let is_useful = |operation: &Operation| match operation.path.as_str() {
            "catalog.describe" | "catalog.list" | "catalog.search" => !to_discover.is_empty(),
            "mesh.diff" => session.env.fleet().has_worktrees && (may_delegate || needs_own_diff(session, &catalog)),
            "mesh.discard" | "mesh.merge" => session.env.fleet().has_worktrees && may_delegate,
            "mesh.members" => !session.profile.authority.is_alone(),
            "mesh.send" => true,
            // These are for code that was written to last. A model that is told of them can still call them.
            "mesh.compensate" | "mesh.receive" | "mesh.signal" => false,
            "session.get" | "session.keys" | "session.set" => session.job.row.keyed_session.is_some(),
            // Its instructions list the skills that it has.
            "skills.load" => session.profile.template.model.instructions.contains("`skills.load`"),
            "user.ask" => session.env.ports.approver.is_some(),
            _ => operation.module.id != "mesh" || may_delegate,
        };

        let direct: Vec<&Operation> = catalog.granted().filter(|operation| is_direct(operation)).collect();
        let mut specs = Vec::new();
        if has_code {
            let mut parts = vec![TEACHING.to_owned()];
            if catalog.authorise("shell.run").is_ok() {
                parts.push(QUOTING.into());
            }
            parts.push(results_of(direct.iter().copied().filter(|operation| is_useful(operation))));
            parts.push(discovery_of(&to_discover));
            parts.push(catalog.declarations_of(|it| it.is_built_in() && !is_direct(it) && is_useful(it)));
            if declares_own {
                parts.push(own_declarations);
            }
            parts.retain(|part| !part.is_empty());
            specs.push(execute(parts.join("\n")));
        }
        let mut paths = BTreeMap::new();
        for (operation, name) in direct.iter().zip(direct_names(&direct)) {
            // One that is not offered can still be called, as by a conversation that began under other settings.
            paths.insert(name.clone(), operation.path.clone());
            if is_useful(operation) {
                specs.push(ToolSpec {
                    name,
                    description: operation.tool.description.clone(),
                    schema: input_of(operation),
                });
            }
        }
        Self { specs, has_code, paths, may_delegate }
    }
}

fn is_own(operation: &Operation) -> bool {
    !operation.is_built_in() && !operation.module.foreign
}

/// Whether it works in a worktree, and cannot run git to see what has changed there.
fn needs_own_diff(session: &Session, catalog: &Catalog) -> bool {
    session.leased.get().is_some_and(|leased| leased.checkout.is_some()) && catalog.authorise("shell.run").is_err()
}

fn execute(description: String) -> ToolSpec {
    let schema = json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] });
    ToolSpec { name: EXECUTE.into(), description: description.trim_end().into(), schema }
}

/// What a script gets from the operations that are direct tools too. Their inputs are declared there.
fn results_of<'a>(direct: impl Iterator<Item = &'a Operation>) -> String {
    let line =
        |operation: &Operation| Some(format!("\n{} → {}", operation.path, operation.tool.output.as_ref()?.outline()?));
    let mut direct = direct.peekable();
    match direct.peek() {
        Some(_) => SAME_TOOLS.to_owned() + &direct.filter_map(line).collect::<String>(),
        None => String::new(),
    }
}

/// The tools of MCP servers are never listed, so the prompt does not grow with their number.
fn discovery_of(modules: &[&Module]) -> String {
    if modules.is_empty() {
        return String::new();
    }
    let mut text = format!("{DISCOVERY} They are under:");
    for module in modules {
        let words = module.description.split_whitespace().collect::<Vec<_>>().join(" ");
        text += &format!("\n- {}{}{}", module.name, if words.is_empty() { "" } else { ": " }, clip(&words, 300));
    }
    text
}

/// An operation's input. That of a built-in one is without what only a validator needs.
fn input_of(operation: &Operation) -> Value {
    let mut schema = operation.tool.input.json().clone();
    if operation.is_built_in() {
        slim(&mut schema);
    }
    schema
}

fn slim(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    let dropped = ["default", "format", "minimum", "maximum", "minLength", "maxLength"];
    keywords.retain(|keyword, value| !dropped.contains(&keyword.as_str()) && *value != false);
    // An optional field may be null, but leaving it out says the same.
    if let Some([kind, null]) = keywords.get("type").and_then(Value::as_array).map(Vec::as_slice)
        && null == "null"
    {
        keywords.insert("type".into(), kind.clone());
    }
    for field in keywords.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        slim(field);
    }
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
