//! `rhizo tools`: the catalogue, as scripts see it. It keeps no state, so it works beside a running task.

use rhizo_actors::{Catalog, Item, ListInput, Page, SearchInput};
use rhizo_schemas::{Error, ErrorCode, fleet::Access, text::clip};
use serde_json::json;

use super::{
    args::{ToolQuery, Tools},
    output::{self, Status},
    progress::warn_of_modules,
    project::Project,
    runtime::block_on,
    service::{Launch, Wishes},
};

const GLOBALS: &str = include_str!("globals.d.ts");

/// Longer names push only their own line out.
const MAX_NAME_COLUMN: usize = 40;

pub(super) fn tools(project: &Project, Tools { query, agent, authority }: Tools, json: bool) -> Result<Status, Error> {
    let builder =
        Launch::new(project, &Wishes { agent: agent.clone(), ..Wishes::of(authority) })?.builder.offline().in_memory();
    block_on(async {
        let mesh = builder.start().await?;
        let (node, records) = mesh.parts();
        let shown = node.catalog(agent.as_deref()).await.and_then(|catalog| show(&catalog, query, json));
        // Its answer comes after the warnings have been committed.
        node.members().await?;
        warn_of_modules(&records, 0);
        mesh.shutdown().await.and(shown).map(|()| Status::Completed)
    })
}

fn show(catalog: &Catalog, query: ToolQuery, json: bool) -> Result<(), Error> {
    let declarations = match query {
        ToolQuery::List { namespace } => {
            print_page(&catalog.list(&ListInput { namespace, limit: Some(usize::MAX), cursor: None }), json);
            return Ok(());
        }
        ToolQuery::Search { query, limit } => {
            print_page(&catalog.search(&SearchInput { query: query.join(" "), limit }), json);
            return Ok(());
        }
        ToolQuery::Describe { paths } => {
            catalog.describe(&paths, usize::MAX).map_err(|error| Error::new(ErrorCode::InvalidInput, error.message))?
        }
        ToolQuery::Types => format!("{GLOBALS}\n{}", catalog.declarations()),
    };
    output::print_either(json, &json!({ "declarations": declarations }), &declarations);
    Ok(())
}

fn print_page(page: &Page, json: bool) {
    if json {
        return output::print_json(&json!(page));
    }
    if page.items.is_empty() {
        return output::say("No operation matches.");
    }
    let width = page.items.iter().map(|item| item.path.chars().count()).max().unwrap_or(0).min(MAX_NAME_COLUMN);
    let line = |Item { path, description, access, confirm, problem }: &Item| {
        let access = if *access == Access::Read { "read " } else { "write" };
        let mut words = clip(&output::one_line(description), 100).into_owned();
        words.extend(confirm.then_some(" [confirm]"));
        words.extend(problem.as_ref().map(|problem| format!(" [unchecked: {}]", output::one_line(problem))));
        format!("{:width$}  {access}  {words}", output::one_line(path)).trim_end().to_owned()
    };
    output::print(&page.items.iter().map(line).collect::<Vec<_>>().join("\n"));
}
