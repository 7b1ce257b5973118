//! The `files` module, and its fence.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use serde_json::{Value, json};

use crate::support::{Project, Ran};

/// Runs code as the agent `a`.
fn exec(project: &Project, code: &str) -> Ran {
    project.rhizo(&["exec", "--json", "--trust", "--as", "a", "-e", code])
}

fn writer(preamble: &str, settings: &str) -> Project {
    Project::of_scripts(preamble, &[("a", &format!("tools.files = 'write'\n{settings}"), "")])
}

/// What reading, and then writing, each path gives.
fn attempts(project: &Project, paths: &[&str]) -> Value {
    let code = format!(
        "const all = [], tried = (call) => call.then(() => 'ok', (error) => error.code);
         for (const path of {}) all.push(await tried(files.read({{path}})) + ' ' + await tried(files.write({{path, text: 'changed'}})));
         return all",
        json!(paths)
    );
    exec(project, &code).result()
}

#[test]
fn files_are_written_edited_listed_and_searched() {
    let project = writer("", "");
    project.write("run.sh", "echo one\n");
    fs::set_permissions(project.root().join("run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    project.write(".gitignore", "build/\n");
    project.write("build/out.txt", "two\n");
    let code = "await files.write({path: 'new/deep/b.txt', text: 'one\\r\\ntwo\\r\\n'});
                await files.edit({path: 'run.sh', old: 'one', new: '$& two'});
                return [await files.read({path: 'run.sh'}), await files.list({path: 'new'}), await files.glob({pattern: '**/*.txt'}),
                        await files.glob({pattern: '*.txt'}), await files.grep({pattern: 'tw.$'}), await files.grep({pattern: 'one', path: 'new/deep/b.txt'})]";
    let found = |path, line, text| json!({"path": path, "line": line, "text": text});
    let expected = json!([
        {"text": "echo $& two\n", "size": 12},
        {"entries": [{"name": "deep", "kind": "folder", "size": 0}]},
        {"paths": ["new/deep/b.txt"]},
        {"paths": []},
        {"matches": [found("new/deep/b.txt", 2, "two"), found("run.sh", 1, "echo $& two")]},
        {"matches": [found("new/deep/b.txt", 1, "one")]},
    ]);
    assert_eq!(exec(&project, code).result(), expected);
    assert_eq!(fs::metadata(project.root().join("run.sh")).unwrap().permissions().mode() & 0o777, 0o755);
    fs::set_permissions(project.root().join("run.sh"), fs::Permissions::from_mode(0o444)).unwrap();
    assert_eq!(attempts(&project, &["run.sh"]), json!(["ok OperationFailed"]));
}

#[test]
fn parallel_edits_of_one_file_all_land() {
    let project = writer("", "");
    project.write("f", "abcdefghij");
    exec(
        &project,
        "await Promise.all([...'abcdefghij'].map((old) => files.edit({path: 'f', old, new: old.toUpperCase()})))",
    )
    .exits(0);
    assert_eq!(project.read("f"), "ABCDEFGHIJ");
}

#[test]
fn nothing_leaves_the_workspace() {
    let project = writer("", "");
    let outside = project.root().with_file_name("outside");
    project.write("../outside/secret", "secret");
    project.write("inside", "");
    for (target, name) in [
        ("../outside", "up"),
        (outside.to_str().unwrap(), "absolute"),
        ("../outside/secret", "file"),
        ("../outside/new", "dangling"),
    ] {
        symlink(target, project.root().join(name)).unwrap();
    }
    symlink("inside", project.root().join("harmless")).unwrap();
    let absolute = outside.join("secret");
    let escapes = [
        "../outside/secret",
        "x/../../outside/secret",
        absolute.to_str().unwrap(),
        "up/secret",
        "up/new",
        "absolute/secret",
        "file",
        "dangling",
    ];
    assert_eq!(attempts(&project, &escapes), json!(vec!["Denied Denied"; escapes.len()]));
    for code in ["files.list({path: 'up'})", "files.grep({pattern: 's', path: 'up'})", "files.glob({pattern: '../**'})"]
    {
        exec(&project, code).fails("Denied");
    }
    assert_eq!(
        exec(&project, "[await files.grep({pattern: 'secret'}), await files.glob({pattern: '**/secret'})]").result(),
        json!([{"matches": []}, {"paths": []}])
    );
    assert_eq!((project.read("../outside/secret"), fs::read_dir(outside).unwrap().count()), ("secret".into(), 1));
    assert_eq!(
        attempts(&project, &["harmless", project.root().join("inside").to_str().unwrap()]),
        json!(["ok ok", "ok ok"])
    );
}

#[test]
fn an_agent_with_a_folder_stays_inside_it() {
    let project = writer("", "folder = 'crates/parser'");
    project.write("crates/parser/lib.rs", "fn");
    project.write("crates/parser2/lib.rs", "fn");
    symlink("../parser2", project.root().join("crates/parser/sibling")).unwrap();
    let paths = ["crates/parser2/lib.rs", "crates/parser/../parser2/lib.rs", "crates/parser/sibling/lib.rs", "lib.rs"];
    assert_eq!(attempts(&project, &paths), json!(vec!["Denied Denied"; 4]));
    let found = exec(
        &project,
        "[(await files.glob({pattern: '**'})).paths, (await files.grep({pattern: 'fn'})).matches.length]",
    );
    assert_eq!(found.result(), json!([["crates/parser/lib.rs"], 1]));
    assert_eq!(attempts(&project, &["crates/parser/lib.rs"]), json!(["ok ok"]));
}

#[test]
fn a_childs_folder_cannot_be_a_link_out_of_its_creators() {
    let spawn = "await mesh.spawn({name: 'child', template: 'linked'}); return await mesh.delegate({to: 'child'})";
    let read = "files.read({path: 'mine/link/secret'}).then(({text}) => text, (error) => error.code)";
    let project = Project::of_scripts("", &[("a", "folder = 'mine'", spawn), ("linked", "folder = 'mine/link'", read)]);
    project.write("theirs/secret", "secret");
    project.write("mine/own", "");
    symlink("../theirs", project.root().join("mine/link")).unwrap();
    assert_eq!(
        (project.run(&[]).result(), project.run(&["--to", "linked"]).result()),
        (json!("Denied"), json!("secret"))
    );
}

#[test]
fn git_the_fleet_file_and_secrets_are_protected_under_any_name() {
    let project = writer("sandbox.read = ['.env.example']", "");
    for path in [".git/config", ".git/HEAD", ".env", "sub/.env.local", ".env.example"] {
        project.write(path, format!("TOKEN of {path}"));
    }
    for (target, name) in [(".git", "repo"), (".env", "plain"), ("rhizo.toml", "fleet")] {
        symlink(target, project.root().join(name)).unwrap();
    }
    let found = exec(&project, "(await files.grep({pattern: 'TOKEN'})).matches.map((match) => match.path)");
    assert_eq!(found.result(), json!([".env.example"]));
    exec(&project, "files.edit({path: '.env', old: 'T', new: 'T'})").fails("Denied");
    assert_eq!(attempts(&project, &[".git/config", "repo/config"]), json!(["Denied Denied", "Denied Denied"]));
    assert_eq!(attempts(&project, &[".git/HEAD", "repo/HEAD", "rhizo.toml", "fleet"]), json!(vec!["ok Denied"; 4]));
    assert_eq!(
        attempts(&project, &[".env", "sub/.env.local", "plain", ".env.example"]),
        json!(["Denied Denied", "Denied Denied", "Denied Denied", "ok ok"])
    );
}

#[test]
fn state_inside_the_workspace_is_hidden() {
    let project = Project::new();
    let code = "[(await files.glob({pattern: '**'})).paths, (await files.list({path: 'user'})).entries,
                 await files.list({path: 'user/rhizo/projects'}).catch((error) => error.code)]";
    assert_eq!(project.rhizo(&["-C", "..", "exec", "--json", "-e", code]).result(), json!([[], [], "Denied"]));
}

#[test]
fn what_is_cut_says_so_and_a_pipe_is_never_opened() {
    let project = writer("", "");
    project.write("text", "aaa€");
    project.write("long", format!("{}\n", "x".repeat(2000)).repeat(2000));
    let code = "const {matches, truncated} = await files.grep({pattern: 'x', path: 'long'});
                return [await files.read({path: 'text', limit: 4}), (await files.read({path: 'text', offset: 3})).text, truncated, matches[0].truncated]";
    assert_eq!(
        exec(&project, code).result(),
        json!([{"text": "aaa", "size": 6, "truncated": true, "next_offset": 3}, "€", true, true])
    );
    Ran::from(project.program("mkfifo", &["pipe"]).output().unwrap()).exits(0);
    assert_eq!(attempts(&project, &["pipe", "."]), json!(vec!["OperationFailed OperationFailed"; 2]));
}
