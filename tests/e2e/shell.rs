//! Commands and background processes, on real processes.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, kill,
    model_server::{ModelServer, answer, calls},
    shell::{for_each_user, processes_with},
    wait_until,
};

const LOOSE: &str = "allow_unprotected = true";

fn script(project: &Project, source: &str) -> Value {
    let helpers = "const start = async (command) => shell.run({command, background: true});
        const failure = (call) => call.then(() => 'ok', (error) => `${error.code}: ${error.message}`);
        const until = async (it, text) => { while (!(await shell.poll(it)).stdout.includes(text)) await sleep(10) };";
    project.exec_granted("shell=write", &format!("{helpers}\n{source}")).result()
}

#[test]
fn a_command_gives_its_status_and_output_and_argv_is_never_read_as_shell_text() {
    for project in for_each_user(LOOSE) {
        project.write("sub/here", "");
        let results = script(
            &project,
            "const pick = ({exit_code, stdout, stderr, signal}) => [exit_code, stdout, stderr.slice(-10), signal];
             return (await Promise.all([{command: 'echo out; echo err >&2; exit 3'}, {argv: ['echo', '$HOME; a  b']}, {argv: ['cat'], stdin: 'in'},
                 {argv: ['cat']}, {argv: ['ls'], cwd: 'sub'}, {argv: ['./no-such-program']}, {command: 'kill -9 $$'}].map((it) => shell.run(it)))).map(pick)",
        );
        let plain = |stdout: &str| json!([0, stdout, "", null]);
        let (first, missing) = (json!([3, "out\n", "err\n", null]), json!([127, "", "not found\n", null]));
        assert_eq!(
            results,
            json!([first, plain("$HOME; a  b\n"), plain("in"), plain(""), plain("here\n"), missing, [137, "", "", 9]])
        );
    }
}

#[test]
fn bad_input_is_refused_before_anything_runs() {
    let project = Project::with_sandbox(LOOSE);
    for input in [
        json!({}),
        json!({"command": "a", "argv": ["a"]}),
        json!({"argv": []}),
        json!({"argv": ["a\0"]}),
        json!({"command": "a", "cwd": "none"}),
    ] {
        assert_eq!(project.shell("write", input).json()["error"]["code"], "InvalidInput");
    }
    project.shell("write", json!({ "command": "ls", "cwd": ".." })).fails("Denied");
    project.shell("none", json!({ "command": "ls" })).fails("Denied");
}

#[test]
fn a_command_returns_though_a_child_still_holds_its_pipe_and_that_child_is_gone() {
    for project in for_each_user(LOOSE) {
        let result = project.sh(&format!("sleep {} & echo ok", project.marker()));
        assert_eq!((&result["stdout"], &result["exit_code"]), (&json!("ok\n"), &json!(0)));
        wait_until(|| processes_with(&project.marker()).is_empty());
    }
}

#[test]
fn output_is_cut_between_characters_and_marked_and_bytes_that_are_no_text_are_marked() {
    for project in for_each_user(LOOSE) {
        let cut = project.shell("read", json!({ "argv": ["printf", "aaa€"], "max_bytes": 4 })).result();
        assert_eq!(
            (&cut["stdout"], &cut["truncated"], &cut["stdout_tail"], &cut["lossy"]),
            (&json!("aaa"), &json!(true), &json!("aaa€"), &json!(null))
        );
        let lossy = project.sh(r"printf 'a\377b'");
        assert_eq!(
            (&lossy["stdout"], &lossy["lossy"], &lossy["truncated"]),
            (&json!("a\u{fffd}b"), &json!(true), &json!(null))
        );
    }
}

#[test]
fn a_flood_fits_a_result_and_a_process_keeps_only_its_last_512_kib() {
    let source = "const front = await shell.run({command: 'head -c 3000000 /dev/zero | tee /dev/stderr; echo end'});
        const back = await start('head -c 30000000 /dev/zero | tr \"\\\\0\" x; echo end'), done = await shell.wait(back);
        const all = await shell.poll({...back, max_bytes: 1e9});
        return [front.truncated, front.stdout_tail.slice(-4), done.stdout.length, done.truncated, done.overflowed, all.stdout.length, all.stdout.slice(-5)]";
    let project = Project::with_sandbox(&format!("{LOOSE}\n[limits.pass]\ncall_result = '2MiB'"));
    assert_eq!(script(&project, source), json!([true, "end\n", 4095, true, true, 512 * 1024, "xend\n"]));
}

#[test]
fn a_command_is_held_to_its_timeout_and_its_processor_time() {
    let project = Project::with_sandbox(&format!("{LOOSE}\ncpu = '1s'"));
    let late = project.shell("read", json!({ "command": "echo begun; sleep 300", "timeout_ms": 1500 })).result();
    assert_eq!(
        (&late["timed_out"], &late["exit_code"], &late["stdout"]),
        (&json!(true), &json!(124), &json!("begun\n"))
    );
    let busy = project.sh("while :; do :; done");
    assert_eq!((&busy["cpu_exceeded"], &busy["signal"], &busy["timed_out"]), (&json!(true), &json!(24), &json!(false)));
}

#[test]
fn a_background_process_takes_lines_in_order_and_stays_pollable_when_it_has_ended() {
    for project in for_each_user(LOOSE) {
        let source = "const it = await start('cat; exit 7'), before = await shell.poll(it);
            await Promise.all(Array.from({length: 30}, (_, n) => shell.stdin({...it, line: `${n}`})));
            await shell.stdin({...it, close: true});
            const {running, exit_code, stdout} = await shell.wait(it);
            return [[before.running, before.exit_code, running, exit_code, (await shell.poll(it)).exit_code], stdout,
                    await failure(shell.stdin({...it, line: ''})), await failure(shell.kill(it)), await failure(shell.poll({handle: 'p-0'}))]";
        let result = script(&project, source);
        assert_eq!(
            (&result[0], &result[1]),
            (&json!([true, null, false, 7, 7]), &json!((0..30).map(|n| format!("{n}\n")).collect::<String>()))
        );
        let says = |place: usize, code: &str, text: &str| {
            result[place].as_str().is_some_and(|it| it.starts_with(code) && it.contains(text))
        };
        assert!(
            says(2, "OperationFailed", "already exited")
                && says(3, "OperationFailed", "already exited")
                && says(4, "InvalidInput", "no process"),
            "{result}"
        );
    }
}

#[test]
fn only_the_last_32_that_ended_are_kept_and_a_process_that_reads_nothing_fails_the_write() {
    let source = "const all = []; for (let n = 0; n < 33; n++) await shell.wait(all[n] = await start('true'));
        const deaf = await start('sleep 300');
        return [await failure(shell.poll(all[0])), await failure(shell.poll(all[1])), await failure(shell.stdin({...deaf, line: 'x'.repeat(200000)}))]";
    let result = script(&Project::with_sandbox(LOOSE), source).to_string();
    assert!(
        result.starts_with("[\"InvalidInput")
            && result.contains(",\"ok\",")
            && result.contains("has not read its input for 5 seconds"),
        "{result}"
    );
}

#[test]
fn kill_gives_the_whole_tree_a_term_and_a_second_and_then_kills_it() {
    for project in for_each_user(LOOSE) {
        let marker = project.marker();
        let polite = format!("(trap 'sleep 0.2; echo tidied; exit' TERM; echo one; sleep {marker} & wait) &");
        let deaf = format!("(trap '' TERM; echo two; exec setsid sleep {marker}) &");
        let source = format!(
            "const it = await start({}); await until(it, 'one'); await until(it, 'two');
             const {{running, stdout}} = await shell.kill(it); return [running, stdout.includes('tidied')]",
            json!(format!("{polite} {deaf} wait"))
        );
        assert_eq!(script(&project, &source), json!([false, true]));
        wait_until(|| processes_with(&marker).is_empty());
    }
}

#[test]
fn no_process_outlives_its_session_or_a_kill_of_rhizo_even_one_that_called_setsid() {
    for project in for_each_user(&format!("{LOOSE}\n[agents.a]\nscript = 'a.js'")) {
        let marker = project.marker();
        let command = format!("(setsid sh -c 'trap \"\" TERM HUP; exec sleep {marker}' &); exec sleep {marker}");
        project.write(
            "a.js",
            format!(
                "await shell.run({{command: {}, background: true}}); await sleep(Number(task.input))",
                json!(command)
            ),
        );
        let gate = "const {task} = await mesh.start({to: 'a', input: 600000});
            const wait = async (name) => { while (!(await files.glob({pattern: name})).paths.length) await sleep(10) };
            await wait('cancel'); await mesh.cancel({task}); await mesh.delegate({to: 'a', input: 200}); await files.write({path: 'ended', text: ''});
            await wait('again'); await mesh.delegate({to: 'a', input: 600000})";
        let child = project.spawn(&["exec", "--trust", "--allow", "shell=write,files=write", "-e", gate]);
        wait_until(|| processes_with(&marker).len() == 2);
        project.write("cancel", "");
        wait_until(|| project.root().join("ended").exists() && processes_with(&marker).is_empty());
        wait_until(|| fs::read_dir(project.state().join("tmp")).unwrap().count() == 0);
        project.write("again", "");
        wait_until(|| processes_with(&marker).len() == 2);
        kill(child);
        wait_until(|| processes_with(&marker).is_empty());
    }
}

fn with_model(server: &ModelServer) -> Project {
    let model = format!("[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'", server.url);
    Project::with_sandbox(&format!("{LOOSE}\n{model}\n[agents.a]\nmodel = 'm'\ntools = {{ shell = 'write' }}"))
}

fn notes(server: &ModelServer) -> Vec<String> {
    let messages = server.requests().pop().unwrap()["messages"].as_array().unwrap().split_at(2).1.to_vec();
    messages
        .iter()
        .filter(|message| message["role"] == "user")
        .map(|message| message["content"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_model_gets_one_note_of_a_natural_exit_and_none_of_a_kill() {
    let code = "const start = (command) => shell.run({command, background: true});
        await shell.kill(await start('sleep 300')); await shell.wait(await start('seq 1000; printf \"a\\\\n\\\\n\\\\nb\" >&2; exit 2'))";
    let flood = json!({ "command": "seq 100000" });
    let server = ModelServer::start([
        calls(&[("execute", json!({ "code": code }))]),
        calls(&[("shell_run", flood)]),
        answer("ok"),
    ]);
    with_model(&server).run(&["go"]).exits(0);
    let [note] = &notes(&server)[..] else { panic!("{:?}", notes(&server)) };
    assert!(
        note.contains("exited with code 2 after ") && note.contains("The end of its stdout:") && note.len() < 1800,
        "{note}"
    );
    assert!(note.ends_with("> 1000\nIts stderr:\n> a\n> b"), "{note}");
    assert!(server.results(2)[1].ends_with("100000\n[exit code 0]"), "a flood is cut to what a model can be shown");
}

#[test]
fn a_session_whose_process_died_with_the_node_is_told_once() {
    let code = "const it = await shell.run({command: 'sleep 300', background: true}); await sleep(2000); return shell.poll(it)";
    let server = ModelServer::start([
        calls(&[("execute", json!({ "code": code }))]),
        calls(&[("files_list", json!({}))]),
        answer("ok"),
    ]);
    let project = with_model(&server);
    for starts in 1..=2 {
        let child = project.spawn(&["run", "--trust", "--id", "k", "go"]);
        wait_until(|| project.count_events("call_ended") == 1 && project.count_events("session_started") == starts);
        kill(child);
    }
    Ran::from(project.command(&["run", "--trust", "--id", "k"]).output().unwrap()).exits(0);
    assert!(server.results(1)[0].contains("a restart ended the process"));
    assert!(
        matches!(&notes(&server)[..], [note] if note.contains("a restart ended your background processes p-")),
        "{:?}",
        notes(&server)
    );
}

#[test]
fn calls_side_by_side_start_no_more_processes_than_the_limit() {
    let source = "const all = await Promise.allSettled(Array.from({length: 40}, () => shell.run({argv: ['sleep', '300'], background: true})));
        return all.filter((it) => it.status === 'fulfilled').length";
    assert_eq!(Project::with_sandbox("").exec_granted("shell=read", source).result(), 32);
}
