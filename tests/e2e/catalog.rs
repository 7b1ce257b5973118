//! Finding and describing operations, from a script and from `rhizo tools`.

use serde_json::{Value, json};

use crate::support::{
    Project,
    mcp::named,
    model_server::{ModelServer, answer, calls},
};

/// Up to 2,500 tools: ten verbs on 25 kinds of thing in ten services.
fn many(count: usize) -> Vec<Value> {
    let services = ["helpdesk", "billing", "calendar", "warehouse", "payroll", "wiki", "chat", "crm", "fleet", "shop"];
    let things = "ticket invoice event shipment employee page message contact vehicle order comment attachment label \
                  report webhook user team note template schedule address payment discount review reminder";
    let verbs = [
        ("create", "Creates a new # and returns its id."),
        ("get", "Fetches one # by its id."),
        ("list", "Lists all #s, a page at a time."),
        ("update", "Changes the fields of an existing #."),
        ("delete", "Removes a # permanently."),
        ("search", "Finds #s whose text matches a query."),
        ("archive", "Hides a # without losing it."),
        ("export", "Downloads #s as a CSV file."),
        ("assign", "Makes a person the owner of a #."),
        ("duplicate", "Makes a copy of a #."),
    ];
    let tool = |service: &str, thing: &str, (verb, words): (&str, &str)| {
        let schema = json!({ "type": "object", "properties": { "id": { "type": "integer" } } });
        json!({ "name": format!("{service}_{verb}_{thing}"), "description": words.replace('#', thing), "inputSchema": schema })
    };
    let all = services
        .iter()
        .flat_map(|service| things.split_whitespace().flat_map(|thing| verbs.map(|verb| tool(service, thing, verb))));
    all.take(count).collect()
}

#[test]
fn the_prompt_is_no_larger_with_2500_tools_than_with_250() {
    let sizes = [250, 2500].map(|count| {
        let count_them = "let [count, cursor] = [0];
            do { const page = await catalog.list({namespace: 'srv', limit: 200, cursor}); count += page.items.length; cursor = page.next_cursor } while (cursor);
            return count";
        let server = ModelServer::start([calls(&[("execute", json!({ "code": count_them }))]), answer("ok")]);
        let model = format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\n", server.url);
        Project::with_mcp(&many(count), &(model + "[agents.a]\nmodel = 'm'\ntools = { srv = 'write' }")).run(&["go"]).exits(0);
        assert_eq!(server.results(1), [json!({ "result": count }).to_string()]);
        // The second request is made with all of them loaded.
        server.requests().iter().map(|request| request.to_string().len()).collect::<Vec<_>>()
    });
    assert!(sizes[0].iter().zip(&sizes[1]).all(|(few, many)| few.abs_diff(*many) <= 100), "{sizes:?}");
}

#[test]
fn among_2500_tools_search_ranks_the_intended_one_in_the_top_three() {
    let table = [
        ("create a helpdesk ticket", "srv.helpdesk_create_ticket"),
        ("I need a new invoice in billing", "srv.billing_create_invoice"),
        ("remove a calendar event", "srv.calendar_delete_event"),
        ("which shipments are in the warehouse? list them", "srv.warehouse_list_shipment"),
        ("change an employee's payroll address", "srv.payroll_update_address"),
        ("find wiki pages about onboarding", "srv.wiki_search_page"),
        ("download the CRM contacts as CSV", "srv.crm_export_contact"),
        ("copy a shop discount", "srv.shop_duplicate_discount"),
        ("who should own this fleet vehicle", "srv.fleet_assign_vehicle"),
        ("archiving old chat messages", "srv.chat_archive_message"),
        ("fetch order by id from the shop", "srv.shop_get_order"),
        ("billingDeleteWebhook", "srv.billing_delete_webhook"),
        ("srv.wiki_get_user", "srv.wiki_get_user"),
        ("read a file", "files.read"),
        ("give another agent a task and wait", "mesh.delegate"),
    ];
    let source = format!(
        "const found = []; for (const [query] of {}) found.push((await catalog.search({{query, limit: 3}})).items.map((item) => item.path)); return found",
        json!(table)
    );
    let found = Project::with_mcp(&many(2500), "").exec_granted("srv=write", &source).result();
    for ((query, intended), top) in table.iter().zip(found.as_array().unwrap()) {
        assert!(top.as_array().unwrap().contains(&json!(intended)), "{query}: {top}");
    }
}

#[test]
fn describe_gives_whole_declarations_or_fails() {
    let project = Project::with_mcp(&many(65), "");
    let source = "const paths = (await catalog.list({namespace: 'srv', limit: 65})).items.map((item) => item.path);
        const describe = (input) => catalog.describe(input).then((it) => it.declarations, (error) => error.code);
        const two = await describe({paths: paths.slice(0, 2)});
        return [two, await describe({paths: paths.slice(0, 2), max_bytes: two.length}) === two,
                await describe({paths: paths.slice(0, 2), max_bytes: two.length - 1}), await describe({paths}), await describe({paths: []}),
                await describe({paths: paths.slice(0, 1), max_bytes: 262145}), await describe({paths: ['srv.nope']})]";
    let two = "declare const srv: {
  /** Hides a employee without losing it. @write */
  helpdesk_archive_employee(input?: { id?: number }): Promise<{
    /** The tool's text, unless it gives only structured content */
    text?: any;
    [key: string]: any;
  }>;
  /** Hides a event without losing it. @write */
  helpdesk_archive_event(input?: { id?: number }): Promise<{
    /** The tool's text, unless it gives only structured content */
    text?: any;
    [key: string]: any;
  }>;
};
";
    assert_eq!(
        project.exec_granted("srv=write", source).result(),
        json!([two, true, "ResultTooLarge", "InvalidInput", "InvalidInput", "InvalidInput", "UnknownOperation"])
    );
}

#[test]
fn the_command_shows_everything_or_what_one_agent_may_call_and_keeps_no_state() {
    let mut tools = named(&["look", "change"]);
    tools[1]["description"] = "Changes \u{1b}[31m things".into();
    let project = Project::with_mcp(&tools, "read = ['look']\n[agents.a]\nscript = 'a.js'\ntools = { srv = 'read' }");
    project.write("a.js", "");
    let show = |args: &[&str]| project.rhizo(&[&["tools"], args, &["--trust"]].concat());
    assert_eq!(
        show(&["list", "srv"]).exits(0).stdout,
        "srv.change  write  Changes \\u{1b}[31m things\nsrv.look    read\n"
    );
    assert_eq!(
        show(&["list", "srv", "--as", "a", "--json"]).json()["items"],
        json!([{"path": "srv.look", "description": "", "access": "read"}])
    );
    assert_eq!(show(&["search", "changing", "things", "--json"]).json()["items"][0]["path"], "srv.change");
    assert!(show(&["describe", "srv.look"]).exits(0).stdout.contains("look(input?: { [key: string]: any })"));
    show(&["describe", "srv.change", "--as", "a"]).exits(2).says("there is no `srv.change`");
    show(&["list", "--as", "b"]).exits(2).says("no agent is named `b`");
    assert!(!project.has_state());
}

#[test]
fn the_declarations_in_the_docs_are_current() {
    let (path, types) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/docs/script-api.d.ts"),
        Project::new().rhizo(&["tools", "types"]).exits(0).stdout,
    );
    if std::env::var_os("RHIZO_UPDATE").is_some() {
        std::fs::write(path, &types).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), types, "run the test with RHIZO_UPDATE=1");
}
