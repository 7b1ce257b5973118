//! The `catalog` module, through which a script looks at the operations that it may call.

use std::sync::LazyLock;

use rhizo_ledger::rules::json::{object_schema, plain};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    fleet::{Module, Tool},
    handles::CallContext,
    session::Execution,
};

const DEFAULT_DESCRIBE_BYTES: usize = 16 * 1024;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DescribeInput {
    #[schemars(length(min = 1, max = 64))]
    paths: Vec<String>,
    /// Default 16384
    #[schemars(range(min = 1, max = 262_144))]
    max_bytes: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct Described {
    declarations: String,
}

pub(super) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let text = json!({ "type": "string" });
        let item =
            object_schema(&json!({ "path": text, "description": text, "access": { "enum": ["read", "write"] } }));
        let page = object_schema(&json!({ "items": { "items": item }, "next_cursor": { "type": ["string", "null"] } }));
        let list = async |call: CallContext, input| Ok(Execution::of(&call).catalog.list(&input));
        let search = async |call: CallContext, input| Ok(Execution::of(&call).catalog.search(&input));
        let describe = async |call: CallContext, DescribeInput { paths, max_bytes }| {
            let declarations =
                Execution::of(&call).catalog.describe(&paths, max_bytes.unwrap_or(DEFAULT_DESCRIBE_BYTES))?;
            Ok(Described { declarations })
        };
        let tools = [
            Tool::new("list", "List the operations that you may call.", list)
                .output_schema(page.clone())
                .plain(|_, page| show_page(page)),
            Tool::new("search", "Find operations by what they do, the best match first.", search)
                .output_schema(page)
                .plain(|_, page| show_page(page)),
            Tool::new("describe", "Get the TypeScript declarations of operations, or of whole modules.", describe)
                .returns::<Described>()
                .plain(|_, described| plain(&described["declarations"])),
        ];
        tools.into_iter().fold(Module::new("catalog"), |module, tool| module.tool(tool.read_only().replay_safe()))
    });
    MODULE.clone()
}

fn show_page(page: &Value) -> String {
    let mut lines = Vec::new();
    for item in page["items"].as_array().into_iter().flatten() {
        let description = plain(&item["description"]).replace('\n', " ");
        lines.push(format!("{} ({}): {description}", plain(&item["path"]), plain(&item["access"])));
    }
    if lines.is_empty() {
        lines.push("No operation matches.".into());
    }
    if page["next_cursor"].is_string() {
        lines.push(format!("[There are more: go on with cursor {}.]", page["next_cursor"]));
    }
    for (module, reason) in page["unavailable"].as_object().into_iter().flatten() {
        lines.push(format!("[`{module}` is unavailable: {}]", plain(reason)));
    }
    lines.join("\n")
}
