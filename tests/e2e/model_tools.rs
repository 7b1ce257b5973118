//! What a model is told of where it works, and the built-in tools as it meets them in direct calls.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    Project, kill,
    model_server::{ModelServer, SILENCE, answer, calls},
    shell::backend,
    wait_until,
};

const WRITER: &str = "tools = { files = 'write', shell = 'write' }";

/// A project with the one agent `a`. `settings` go on from its table.
fn project_for(server: &ModelServer, settings: &str) -> Project {
    let project = Project::new();
    project.configure(server, settings);
    project
}

impl Project {
    fn configure(&self, server: &ModelServer, settings: &str) {
        let model =
            format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\ncontext_window = 32768", server.url);
        let sandbox = format!("[sandbox]\nbackend = '{}'\nallow_unprotected = true", backend());
        self.write("rhizo.toml", format!("{model}\n{sandbox}\n[agents.a]\nmodel = 'm'\n{settings}"));
    }
}

/// What a model is shown of the calls of one response, in a project that `prepare` has filled.
fn shown(prepare: impl FnOnce(&Project), made: &[(&str, Value)]) -> (Project, Vec<String>) {
    let server = ModelServer::start([calls(made), answer("ok")]);
    let project = project_for(&server, WRITER);
    prepare(&project);
    project.run(&["go"]).exits(0);
    (project, server.results(1))
}

fn texts_of(request: &Value, role: &str) -> Vec<String> {
    let messages = request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    messages.map(|message| message["content"].as_str().unwrap().into()).collect()
}

fn tool<'a>(request: &'a Value, name: &str) -> Option<&'a Value> {
    request["tools"].as_array().unwrap().iter().map(|tool| &tool["function"]).find(|tool| tool["name"] == name)
}

#[test]
fn a_read_gives_numbered_lines_and_a_script_gets_them_as_an_object() {
    let prepare = |project: &Project| {
        project.write("a.txt", "one\r\n\ttwo \"2\"\r\nthree\r\nfour");
        project.write("empty", "");
        project.write("binary", [0, 1, 2]);
    };
    let read = |input| ("files_read", input);
    let (project, results) = shown(
        prepare,
        &[
            read(json!({ "path": "a.txt" })),
            read(json!({ "path": "a.txt", "line": 2, "lines": 2 })),
            read(json!({ "path": "a.txt", "line": 9 })),
            read(json!({ "path": "empty" })),
            read(json!({ "path": "binary" })),
        ],
    );
    assert_eq!(
        results,
        [
            "1\tone\n2\t\ttwo \"2\"\n3\tthree\n4\tfour",
            "2\t\ttwo \"2\"\n3\tthree\n[There is more, of 26 bytes in all: go on with line 4.]",
            "Error (OperationFailed): `a.txt`: it has only 4 lines",
            "[The file is empty.]",
            "[It is not text, and has 3 bytes.]",
        ]
    );
    assert_eq!(
        project.exec("files.read({path: 'a.txt', line: 3, lines: 1})").result(),
        json!({ "text": "three\r\n", "size": 26, "line": 3, "truncated": true, "next_offset": 22, "next_line": 4 })
    );
}

#[test]
fn a_long_file_comes_in_pages_that_add_up_to_it() {
    let lines: Vec<String> = (0..9000)
        .map(|number| format!("\"é\" is in line {number:06}"))
        .chain(["x".repeat(70_000), "last".into()])
        .collect();
    let server = ModelServer::with(|request| {
        let page = texts_of(request, "tool").pop().unwrap_or("[go on with line 1.]".into());
        let Some((_, next)) = page.rsplit_once("go on with ") else { return answer("ok") };
        let (unit, number) = next.trim_end_matches(".]").split_once(' ').unwrap();
        calls(&[("files_read", json!({ "path": "long", unit: number.parse::<u64>().unwrap() }))])
    });
    let project = project_for(&server, "");
    // Its window is as large as one page needs, and the conversation is not to be compacted.
    project.write(
        "rhizo.toml",
        project.read("rhizo.toml").replace("context_window = 32768", "[limits.pass]\noutput = '32KiB'"),
    );
    project.write("long", lines.join("\n"));
    project.run(&["go"]).exits(0);

    let pages = texts_of(server.requests().last().unwrap(), "tool");
    let mut read = vec![String::new(); lines.len()];
    for line in pages.iter().flat_map(|page| page.lines()).filter(|line| !line.starts_with('[')) {
        let (number, text) = line.split_once('\t').unwrap();
        read[number.parse::<usize>().unwrap() - 1] += text;
    }
    assert!(read == lines && pages.iter().all(|page| page.len() <= 32 * 1024));
}

#[test]
fn whatever_is_too_long_for_a_small_window_is_cut_and_keeps_what_matters() {
    let prepare = |project: &Project| project.write("long", "a line of text\n".repeat(14_000));
    let (_, results) = shown(
        prepare,
        &[
            ("files_read", json!({ "path": "long" })),
            ("files_grep", json!({ "pattern": "line" })),
            (
                "shell_run",
                json!({ "command": "echo FIRST; cat long; printf '\\033[31mLAST\\033[0m\\n'; echo oops >&2; exit 3" }),
            ),
        ],
    );
    assert!(results.iter().all(|result| result.len() <= 32 * 1024 / 3), "a turn takes a quarter of the window");
    assert!(results[0].starts_with("1\ta line of text\n2\t") && results[0].contains("go on with line "));
    assert!(results[1].starts_with("long\n1:a line of text\n") && results[1].ends_with("`path` or `glob`.]"));
    assert!(results[2].starts_with("FIRST\na line") && results[2].contains("[the middle is cut"));
    assert!(results[2].ends_with("text\nLAST\n[stderr]\noops\n[exit code 3]"), "{}", results[2]);
}

#[test]
fn an_edit_shows_its_change_or_the_nearest_place_and_later_calls_see_it() {
    let prepare = |project: &Project| project.write("a.go", "func main() {\n\tx := 1\n\tuse(x, x)\n}\n");
    let edit = |old, new, all| ("files_edit", json!({ "path": "a.go", "old": old, "new": new, "replace_all": all }));
    let (_, results) = shown(
        prepare,
        &[
            edit("    x := 1", "", false),
            edit("x", "count", false),
            ("shell_run", json!({ "command": "sleep 0.2; sed -i s/1/2/ a.go" })),
            edit("x", "count", true),
            ("shell_run", json!({ "command": "grep -c count a.go" })),
        ],
    );
    assert!(
        results[0].ends_with("At line 2 only white space differs (the file has tabs):\n2\t\tx := 1"),
        "{}",
        results[0]
    );
    assert!(results[1].contains("several places (line 2, 3, 3)"), "{}", results[1]);
    assert_eq!(
        results[3],
        "Edited a.go, in 3 places:\n@@ -1,4 +1,4 @@\n func main() {\n-\tx := 2\n-\tuse(x, x)\n+\tcount := 2\n+\tuse(count, count)\n }\n"
    );
    assert_eq!(results[4], "2\n[exit code 0]");
}

#[test]
fn utf16_is_read_as_text_searched_and_kept_by_an_edit() {
    let encoded = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect::<Vec<u8>>()
    };
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let (project, results) = shown(
            |project| project.write("a.ps1", encoded("one 😀\r\ntwo\r\n", to_bytes)),
            &[
                ("files_read", json!({ "path": "a.ps1" })),
                ("files_grep", json!({ "pattern": "^two$" })),
                ("files_edit", json!({ "path": "a.ps1", "old": "😀\ntwo", "new": "é\n2" })),
            ],
        );
        assert_eq!(results[..2], ["1\tone 😀\n2\ttwo", "a.ps1\n2:two"]);
        assert_eq!(fs::read(project.root().join("a.ps1")).unwrap(), encoded("one é\r\n2\r\n", to_bytes));
    }
}

#[test]
fn grep_gives_context_and_filters_by_glob() {
    let prepare = |project: &Project| {
        project.write("src/deep/a.rs", "1\n2\nhit\n4\nhit\n6\n7\n8\n9\nhit\n");
        project.write("src/b.js", "hit\n");
    };
    let (project, results) = shown(
        prepare,
        &[
            ("files_grep", json!({ "pattern": "hit", "glob": "*.rs", "context": 1 })),
            ("files_grep", json!({ "pattern": "hit", "glob": "src/*.{js,ts}" })),
            ("files_grep", json!({ "pattern": "hit", "path": "src", "glob": "*.py" })),
            ("files_list", json!({ "path": "src" })),
        ],
    );
    assert_eq!(
        results,
        [
            "src/deep/a.rs\n2-2\n3:hit\n4-4\n5:hit\n6-6\n9-9\n10:hit",
            "src/b.js\n1:hit",
            "Nothing matches.",
            "b.js (4 bytes)\ndeep/"
        ]
    );
    assert_eq!(
        project.exec("files.grep({pattern: '^4', context: 1})").result()["matches"],
        json!([{ "path": "src/deep/a.rs", "line": 4, "text": "4", "before": ["hit"], "after": ["hit"] }])
    );
}

#[test]
fn a_modules_name_describes_its_operations() {
    let declarations = Project::new().exec("catalog.describe({paths: ['files']})").result()["declarations"].to_string();
    assert!(
        declarations.contains("read(input") && declarations.contains("grep(input") && !declarations.contains("write(")
    );
    Project::new().exec("catalog.describe({paths: ['file']})").fails("UnknownOperation");
}

#[test]
fn a_folders_instructions_are_given_once_in_a_conversation() {
    let read = |path: &str| calls(&[("files_read", json!({ "path": path }))]);
    let script = calls(&[("execute", json!({ "code": "files.read({path: 'web/deep/b.js'})" }))]);
    let turns = [
        read("top.js"),
        read("web/app.js"),
        script,
        answer("ok"),
        read("web/app.js"),
        answer("ok"),
        read("web/app.js"),
        answer("ok"),
    ];
    let server = ModelServer::start(turns);
    let project = project_for(&server, "");
    for (path, text) in [
        ("AGENTS.md", "Of the top"),
        ("web/AGENTS.md", "Use tabs"),
        ("web/deep/AGENTS.md", "Go deep"),
        ("top.js", "1"),
        ("web/app.js", "1"),
        ("web/deep/b.js", "1"),
    ] {
        project.write(path, text);
    }
    project.run(&["--id", "k", "go"]).exits(0);
    project.run(&["--continue", "k", "again"]).exits(0);
    project.write("../user/fleet.toml", project.read("rhizo.toml"));
    project.run(&["--no-project-config", "--fleet", "../user/fleet.toml", "go"]).exits(0);

    let counts = |request: usize| {
        ["Of the top", "Use tabs", "Go deep"].map(|text| server.requests()[request].to_string().matches(text).count())
    };
    assert_eq!([1, 2, 3, 5, 7].map(counts), [[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 1, 1], [0, 0, 0]]);
}

#[test]
fn a_skills_script_runs_from_its_folder_and_a_manual_skill_is_not_offered() {
    let server = ModelServer::with(|request| match &texts_of(request, "tool")[..] {
        [] => calls(&["own", "mine", "manual"].map(|name| ("skills_load", json!({ "name": name })))),
        [own, mine, _] => {
            let folder =
                |loaded: &str| loaded.split_once("start at ").unwrap().1.split_once(", where").unwrap().0.to_owned();
            calls(&[(
                "shell_run",
                json!({ "command": format!("{0}/scripts/x.sh; {1}/scripts/x.sh; cat {1}/.env {1}/../../*.toml", folder(own), folder(mine)) }),
            )])
        }
        _ => answer("ok"),
    });
    let project = project_for(&server, &format!("{WRITER}\nworkspace = 'worktree'"));
    project.commit_once();
    for (folder, more) in [
        (".agents/skills/own", ""),
        ("../user/rhizo/skills/mine", ""),
        (".agents/skills/manual", "disable-model-invocation: true\n"),
    ] {
        project.write(
            &format!("{folder}/SKILL.md"),
            format!("---\ndescription: For {folder}\n{more}---\nRun scripts/x.sh"),
        );
        project.write(
            &format!("{folder}/scripts/x.sh"),
            format!("#!/bin/sh\necho ran {}\n", folder.rsplit('/').next().unwrap()),
        );
        project.write(&format!("{folder}/.env"), "SECRET");
        fs::set_permissions(project.root().join(folder).join("scripts/x.sh"), fs::Permissions::from_mode(0o755))
            .unwrap();
    }
    project.write("../user/rhizo/config.toml", "# SECRET");
    project.run(&["go"]).exits(0);
    let results = server.results(2);
    assert!(results[2].contains("there is no skill `manual`") && !server.requests()[0].to_string().contains("manual"));
    assert!(results[3].starts_with("ran own\nran mine\n") && !results[3].contains("SECRET"), "{}", results[3]);
}

#[test]
fn a_reader_is_offered_no_escape_and_an_agent_that_is_alone_no_delegation() {
    let server = ModelServer::start([answer("ok"), answer("ok"), answer("ok")]);
    for settings in [WRITER, "tools.shell = 'read'\ndelegates_to = []", "tools.shell = 'read'\nexpose = 'code'"] {
        project_for(&server, settings).run(&["go"]).exits(0);
    }
    let [writer, reader, coding] = &server.requests()[..] else { panic!("three requests were expected") };
    let run = |request| tool(request, "shell_run").unwrap().to_string();
    assert!(run(writer).contains("can write your folder") && run(writer).contains("escape"));
    assert!(
        run(reader).contains("read-only")
            && !run(reader).contains("escape")
            && !reader.to_string().contains("`escape`")
    );
    assert!(coding.to_string().contains("your folder is read-only") && !coding.to_string().contains("escape?"));
    assert!(tool(writer, "mesh_delegate").is_some() && !reader.to_string().contains("mesh.start"));
    for name in ["mesh_delegate", "mesh_spawn", "mesh_merge", "catalog_search", "files_write"] {
        assert!(tool(reader, name).is_none(), "{name}");
    }
    assert!(tool(writer, "mesh_merge").is_none(), "no agent has a worktree");
    assert_eq!(writer.to_string().matches("Read a file as text").count(), 1);
}

#[test]
fn the_system_prompt_stays_the_same_through_a_kill_and_follow_ups_and_a_change_comes_as_a_note() {
    let server = ModelServer::start([SILENCE.into(), answer("ok"), answer("ok"), answer("ok")]);
    let project = project_for(&server, WRITER);
    project.commit_once();
    project.git(&["branch", "-M", "first"]);
    let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
    wait_until(|| server.requests().len() == 1);
    kill(child);
    project.git(&["branch", "-M", "second"]);
    project.run(&["--id", "k"]).exits(0);
    project.run(&["--id", "again", "--continue", "k", "again"]).exits(0);
    project.write("rhizo.toml", project.read("rhizo.toml").replace("[sandbox]", "[sandbox]\nnetwork = true"));
    project.run(&["--continue", "again", "once more"]).exits(0);

    let requests = server.requests();
    let system = texts_of(&requests[0], "system").remove(0);
    for fact in
        [project.root().to_str().unwrap(), "on linux", "Today is 2", "branch first", "at once", "have no network"]
    {
        assert!(system.contains(fact), "{fact}: {system}");
    }
    assert!(requests.iter().all(|request| texts_of(request, "system") == [system.clone()]));
    let notes = |request: usize| {
        texts_of(&requests[request], "user").into_iter().filter(|text| text.starts_with("Note")).collect::<Vec<_>>()
    };
    assert!(notes(1).len() == 1 && notes(1)[0].contains("branch second") && notes(2) == notes(1));
    assert!(notes(3)[1].contains("Commands can use the network"), "{:?}", notes(3));
}
