//! Operations as TypeScript declarations, one `declare const` for each global.

use std::collections::BTreeMap;

use rhizo_schemas::fleet::Access;

use super::Operation;
use crate::schema::{
    Schema,
    typescript::{block, comment, key},
};

#[derive(Default)]
struct Namespace<'a> {
    namespaces: BTreeMap<&'a str, Self>,
    operations: BTreeMap<&'a str, &'a Operation>,
}

type Aliases<'a> = BTreeMap<&'a String, &'a String>;

/// `more_parameters` follows each operation's input.
pub(super) fn declarations<'a>(operations: impl IntoIterator<Item = &'a Operation>, more_parameters: &str) -> String {
    let mut globals = Namespace::default();
    for operation in operations {
        let module = &operation.module;
        let tool = operation.tool.name.as_str();
        let (above, last) = tool.rsplit_once('.').filter(|_| !module.foreign).unwrap_or(("", tool));
        let names = module.name.split('.').chain(above.split_terminator('.'));
        let namespace = names.fold(&mut globals, |outer, name| outer.namespaces.entry(name).or_default());
        namespace.operations.insert(last, operation);
    }
    let mut aliases = Aliases::new();
    let mut parts: Vec<String> = (globals.namespaces.iter())
        .map(|(name, namespace)| {
            format!("declare const {name}: {};\n", namespace.declare(more_parameters, &mut aliases))
        })
        .collect();
    parts.extend(aliases.into_iter().map(|(name, text)| format!("type {name} = {text};\n")));
    parts.join("\n")
}

impl<'a> Namespace<'a> {
    fn declare(&self, more_parameters: &str, aliases: &mut Aliases<'a>) -> String {
        let mut members: Vec<String> =
            self.operations.iter().map(|(name, operation)| method(name, operation, more_parameters, aliases)).collect();
        members.extend(
            self.namespaces
                .iter()
                .map(|(name, inner)| format!("{}: {}", key(name), inner.declare(more_parameters, aliases))),
        );
        block(members)
    }
}

fn method<'a>(name: &str, operation: &'a Operation, more_parameters: &str, aliases: &mut Aliases<'a>) -> String {
    let tool = &operation.tool;
    let mut type_of = |schema: &'a Schema| {
        schema.declared().map_or("any", |declared| {
            aliases.extend(&declared.aliases);
            &declared.text
        })
    };
    let input = type_of(&tool.input);
    let output = tool.output.as_deref().map_or("any", &mut type_of);
    let mut words = tool.description.clone();
    words.extend((tool.access == Access::Write).then_some(" @write"));
    words.extend(tool.confirm.then_some(" @confirm A person must allow it."));
    words.extend(tool.schema_problem().map(|problem| format!(" @unchecked {problem}")));
    let schema = tool.input.json();
    let needs_nothing = schema["type"] == "object" && schema["required"].as_array().is_none_or(Vec::is_empty);
    format!(
        "{}{}(input{}: {input}{more_parameters}): Promise<{output}>",
        comment(&words),
        key(name),
        if needs_nothing { "?" } else { "" }
    )
}
