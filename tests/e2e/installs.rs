//! Installing extensions, consent, and the registry.

use std::fs;

use serde_json::json;

use crate::{extensions::EXAMPLES, inbox::finish, support::Project};

fn package(project: &Project, name: &str, capabilities: &str, says: u32) {
    project.write(
        &format!("{name}/extension.toml"),
        format!("name = '{name}'\ncapabilities = ['commands', {capabilities}]\ncommands.say = ''"),
    );
    project.write(
        &format!("{name}/main.js"),
        format!("export default {{ commands: {{ say: (args) => [{says}, ...args] }} }}"),
    );
}

#[test]
fn a_project_keeps_its_revision_and_one_that_wants_more_needs_new_consent() {
    let project = Project::of_scripts("", &[("a", "", "1")]);
    let said = || project.report(&["extension", "run", "ext", "say", "x"])["result"].take();
    package(&project, "ext", "", 1);
    let first = project.report(&["extension", "add", "ext"]);
    project.rhizo(&["extension", "enable", "ext"]).exits(2).says("add commands that you can run");
    project.rhizo(&["extension", "run", "ext", "say"]).exits(2).says("no extension `ext` is enabled");
    project.extend("ext", &[]);
    package(&project, "ext", "", 2);
    assert_ne!(project.report(&["extension", "add", "ext"])["revision"], first["revision"]);
    assert_eq!(said(), json!([1, "x"]));
    project.report(&["extension", "enable", "ext"]);
    package(&project, "ext", "'files'", 3);
    project.report(&["extension", "add", "ext"]);
    assert!(
        !project
            .rhizo(&["extension", "enable", "ext"])
            .exits(2)
            .says("asks for more:\n  files")
            .stderr
            .contains("commands")
    );
    assert_eq!(said(), json!([2, "x"]));
    project.report(&["extension", "enable", "ext", "--without", "files"]);
    assert_eq!(
        project.report(&["extension", "enable", "ext", "--yes"])["enabled"]["capabilities"],
        json!(["commands"])
    );
    std::fs::rename(project.root().join("ext"), project.root().join("namesake")).unwrap();
    project.report(&["extension", "add", "namesake"]);
    project.rhizo(&["extension", "enable", "ext"]).exits(2).says("namesake, asks for:");
    std::fs::rename(project.root().join("namesake"), project.root().join("ext")).unwrap();
    project.report(&["extension", "disable", "ext"]);
    project.write("rhizo.toml", project.read("rhizo.toml") + "tools.ext = 'none'");
    project.run(&[]).exits(0);
    project.report(&["extension", "remove", "ext"]);
    assert!(
        project.report(&["extension", "list"])["extensions"] == json!([])
            && project.home().join("extensions/revisions").read_dir().unwrap().count() == 0
    );

    for (file, text, problem) in [
        ("extension.toml", "name = 'files'", "that name is taken"),
        ("extension.toml", "name = 'x'\ncapabilities = ['root']", "extension.toml:2"),
    ] {
        project.write(&format!("ext/{file}"), text);
        project.rhizo(&["extension", "add", "ext"]).exits(2).says(problem);
    }
    std::os::unix::fs::symlink("../a.js", project.root().join("ext/link")).unwrap();
    project.rhizo(&["extension", "add", "ext"]).exits(2).says("link is a link");
}

#[test]
fn a_git_url_gives_the_revision_of_its_files_and_installs_at_once_all_stand() {
    let project = Project::new();
    package(&project, "ext", "", 1);
    for args in [
        &["init", "-q"][..],
        &["add", "."],
        &["-c", "user.name=n", "-c", "user.email=n@example.com", "commit", "-qm", "First"],
        &["tag", "v1"],
    ] {
        project.git(&[&["-C", "ext"], args].concat());
    }
    let url = format!("file://{}/ext#v1", project.root().display());
    assert_eq!(
        project.report(&["extension", "add", &url])["revision"],
        project.report(&["extension", "add", "ext"])["revision"]
    );
    project.rhizo(&["extension", "add", &url.replace("v1", "v2")]).exits(2).says("git could not fetch");
    let names = ["a", "b", "c", "d", "e", "f"];
    names.iter().for_each(|name| package(&project, name, "", 1));
    names
        .map(|name| project.spawn(&["extension", "add", name]))
        .into_iter()
        .for_each(|child| drop(finish(child).exits(0)));
    assert_eq!(project.report(&["extension", "list"])["extensions"].as_array().unwrap().len(), 7);
}

#[test]
fn a_registry_that_cannot_be_read_is_set_aside_and_told_of_once() {
    let project = Project::of_scripts("", &[("a", "", "return todo.add({steps: ['s']})")]);
    project.extend(&format!("{EXAMPLES}/todo"), &[]);
    let folder = project.home().join("extensions");
    fs::write(folder.join("registry.json"), "{\"format\": 9}").unwrap();
    project.rhizo(&["extension", "list"]).exits(1).says("a newer Rhizo");
    fs::write(folder.join("registry.json"), "{\"form").unwrap();
    project.rhizo(&["extension", "list"]).exits(0).says(&format!("todo: rhizo extension add {EXAMPLES}/todo"));
    assert_eq!(
        (project.rhizo(&["extension", "list"]).stderr.as_str(), project.run(&[]).result()),
        ("", json!("1. [ ] s"))
    );
    assert!(
        folder.read_dir().unwrap().any(|entry| fs::read(entry.unwrap().path()).is_ok_and(|bytes| bytes == b"{\"form"))
    );
}

#[test]
fn an_agents_install_needs_a_fresh_approval_of_those_very_files() {
    let twice = "const add = () => extensions.install({source: task.input}).then(it => it.name, error => error.code); return [await add(), await add()]";
    let project = Project::of_scripts("", &[("a", "tools.extensions = 'write'", twice), ("b", "", twice)]);
    package(&project, "ext", "", 1);
    for args in [&["--to", "b", "ext"][..], &["ext"], &["--approvals", "ask", &format!("{EXAMPLES}/todo")]] {
        assert_eq!(project.run(args).result(), json!(["Denied", "Denied"]));
    }
    let child = project.start_asking(&["run", "ext"]);
    let first = project.inbox(1).remove(0);
    assert_eq!(first["input"]["capabilities"], json!(["commands"]));
    project.decide("approve", &first, &["--for-task"]).exits(2).says("only this once");
    project.decide("approve", &first, &[]).exits(0);
    let second = project.inbox(1).remove(0);
    package(&project, "ext", "", 2);
    project.decide("approve", &second, &[]).exits(0);
    assert_eq!(finish(child).result(), json!(["ext", "Denied"]));
    let listed = project.report(&["extension", "list"])["extensions"][0].take();
    assert!(listed["installed"]["revision"] == first["input"]["revision"] && listed["enabled"].is_null());
}
