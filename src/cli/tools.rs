//! `rhizo tools`: the catalogue, as scripts see it. It keeps no state, so it works beside a running task.

use serde_json::json;

use super::{
    args::{ToolQuery, Tools},
    output::{self, Status},
};
use crate::{
    Access, Error, ErrorCode, Project,
    project::{LoadOptions, Needs},
    service::block_on,
    text::{clip, one_line},
    tool::{Catalog, Item, ListInput, Page, SearchInput},
};

const GLOBALS: &str = include_str!("globals.d.ts");

/// Longer names push only their own line out.
const MAX_NAME_COLUMN: usize = 40;

pub(super) fn tools(project: &Project, Tools { query, agent, authority }: Tools, json: bool) -> Result<Status, Error> {
    let options = LoadOptions { agent, ..authority.options(Needs::Nothing) };
    block_on(async { show(&project.catalog(&options).await?, query, json) })?;
    Ok(Status::Completed)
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
        let mut words = clip(&one_line(description), 100).into_owned();
        words.extend(confirm.then_some(" [confirm]"));
        words.extend(problem.as_ref().map(|problem| format!(" [unchecked: {}]", one_line(problem))));
        format!("{:width$}  {access}  {words}", one_line(path)).trim_end().to_owned()
    };
    output::print(&page.items.iter().map(line).collect::<Vec<_>>().join("\n"));
}
