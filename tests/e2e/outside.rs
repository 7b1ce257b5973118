//! Other people's programs: real MCP servers, and the TypeScript compiler. `tests/outside/run` installs them.

use serde_json::json;

use crate::support::{Project, Ran};

fn with_real_servers() -> Project {
    let project = Project::new();
    project.write(
        "rhizo.toml",
        "[mcp.fs]\ncommand = ['mcp-server-filesystem', '.']\ntrust_hints = true\n\
         [mcp.git]\ncommand = ['mcp-server-git']\nread = ['git_log', 'git_show']\n\
         [mcp.everything]\ncommand = ['mcp-server-everything', 'stdio']",
    );
    project
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn one_pass_joins_data_from_the_real_filesystem_and_git_servers() {
    let project = with_real_servers();
    let git = |args: &[&str]| project.git(args);
    git(&["init", "-q"]);
    for (path, text, message) in
        [("docs/a.txt", "one", "Begin"), ("docs/b.txt", "x y", "Add b"), ("docs/a.txt", "one two three", "Extend")]
    {
        project.write(path, text);
        git(&["add", "docs"]);
        git(&["commit", "-qm", message]);
    }
    let source = format!(
        "const repo_path = {};
         const [listing, log] = await Promise.all([fs.list_directory({{path: `${{repo_path}}/docs`}}), git.git_log({{repo_path}})]);
         const commits = await Promise.all(log.text.match(/[0-9a-f]{{40}}/g).map((revision) => git.git_show({{repo_path, revision}})));
         return Promise.all(listing.content.match(/\\w+\\.txt/g).map(async (name) => ({{
             name,
             words: (await fs.read_text_file({{path: `${{repo_path}}/docs/${{name}}`}})).content.split(' ').length,
             commits: commits.filter((commit) => commit.text.includes(name)).length,
         }})))",
        json!(project.root())
    );
    assert_eq!(
        project.exec_granted("fs=read,git=read", &source).result(),
        json!([{ "name": "a.txt", "words": 3, "commits": 2 }, { "name": "b.txt", "words": 2, "commits": 1 }])
    );
    project.exec_granted("fs=read", "fs.write_file({path: 'x', content: ''})").fails("Denied");
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn the_tools_of_real_servers_are_found_by_plain_queries_and_give_images_and_structure() {
    let project = with_real_servers();
    let table = [
        ("show the commit history", "git.git_log"),
        ("rename a file", "fs.move_file"),
        ("make a new directory", "fs.create_directory"),
        ("switch to another branch", "git.git_checkout"),
        ("sum of two numbers", "everything.get-sum"),
        ("when was this file last modified", "fs.get_file_info"),
    ];
    let source = format!(
        "const found = await Promise.all({}.map(async ([query]) => (await catalog.search({{query, limit: 3}})).items.map((item) => item.path)));
         return [found, (await everything['get-tiny-image']()).images, Object.keys(await everything['get-structured-content']({{location: 'Chicago'}}))]",
        json!(table)
    );
    let result = project.exec_granted("fs=write,git=write,everything=write", &source).result();
    for ((query, intended), top) in table.iter().zip(result[0].as_array().unwrap()) {
        assert!(top.as_array().unwrap().contains(&json!(intended)), "{query}: {top}");
    }
    assert_eq!((&result[1], &result[2][0]), (&json!(["img_0"]), &json!("temperature")));
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn the_typescript_compiler_accepts_the_declarations_and_catches_a_wrong_call_by_them() {
    let tree = json!({
        "type": "object",
        "description": "ends */ early",
        "properties": {
            "a-b": { "type": "string", "description": "*/ \u{2028} declare const x: never; /*" },
            "pair": { "prefixItems": [{ "type": "number" }, { "enum": ["*/", null] }], "minItems": 2, "items": false },
            "children": { "type": "array", "items": { "$ref": "#" } },
            "new": { "$ref": "#/$defs/any%20json" },
        },
        "required": ["a-b"],
        "$defs": { "any json": { "anyOf": [{ "type": "number" }, { "additionalProperties": { "$ref": "#/$defs/any%20json" } }] } },
    });
    let names = ["get-item", "get_item", "get.item", "get", "2fa", "new"];
    let tools =
        names.map(|name| json!({ "name": name, "description": "*/ oops", "inputSchema": tree, "outputSchema": tree }));
    let project = Project::with_mcp(&tools, &with_real_servers().read("rhizo.toml"));
    let types = project.rhizo(&["tools", "types", "--trust"]).exits(0).stdout;
    assert!(
        ["fs", "git", "everything", "srv"].iter().all(|name| types.contains(&format!("declare const {name}:")))
            && !types.contains("@unchecked")
    );
    project.write("rhizo.d.ts", types);
    project.write(
        "script.ts",
        "const tree = await srv['get.item']({'a-b': '', pair: [1, null], children: [{'a-b': '', new: {deep: {er: 1}}}]});
         export const name: string | undefined = tree.children?.[0].children?.[0]['a-b'];
         await srv.new({'a-b': (await fs.read_text_file({path: 'x'})).content});
         // @ts-expect-error
         await srv['2fa']({'a-b': '', pair: [1, 2]});
         // @ts-expect-error
         await git.git_log({});",
    );
    let flags = [
        "--noEmit",
        "--strict",
        "--target",
        "esnext",
        "--lib",
        "esnext",
        "--module",
        "esnext",
        "rhizo.d.ts",
        "script.ts",
    ];
    Ran::from(project.program("tsc", &flags).output().unwrap()).exits(0);
}
