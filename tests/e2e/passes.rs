//! JavaScript in the sandbox.

use serde_json::json;

use crate::support::Project;

#[test]
fn the_forms_that_people_and_models_write_all_run() {
    let project = Project::new();
    for source in [
        "return 2",
        "1+1",
        "1+1;",
        "```js\nreturn 2\n```",
        "async () => 2",
        "export default async () => 2",
        "const files = 2; return files // end",
    ] {
        assert_eq!(project.exec(source).result(), 2, "{source}");
    }
    assert_eq!(project.exec("return '```js\\nx\\n```'").result(), "```js\nx\n```");
    assert_eq!(project.exec("").result(), json!(null));
    project.write("typed.js", "\u{feff}const text = `a\r\nb`;\r\nreturn text\r\n");
    assert_eq!(project.rhizo(&["exec", "typed.js"]).exits(0).stdout, "a\nb\n");
}

#[test]
fn each_way_to_fail_has_its_code_and_the_next_pass_works() {
    let project =
        Project::of_scripts("[limits.pass]\ntimeout = '1500ms'\nmemory = '16MiB'\ncalls = 20", &[("a", "", "")]);
    for (source, code, says) in [
        ("let a;\nconst n: number = 2; return n", "SourceInvalid", "(line 2); only plain JavaScript"),
        ("const a = null;\n\na.x", "GuestThrew", "(line 3)"),
        ("throw {code: 'Denied'}", "GuestThrew", "Denied"),
        ("setTimeout(() => { throw new Error('late') }); await sleep(1e6)", "GuestThrew", "late"),
        ("const f = () => f() + 1; f()", "GuestThrew", "RangeError"),
        ("for (;;) try { for (;;); } catch {}", "DeadlineExceeded", "limits.pass.timeout"),
        ("for(;;) new Promise(() => { for(;;); })", "DeadlineExceeded", "1s 500ms"),
        ("Array.prototype.reverse.call({length: 2**53-1})", "DeadlineExceeded", ""),
        ("/(a+)+b/.test('a'.repeat(60))", "DeadlineExceeded", ""),
        ("const all = []; for (;;) all.push(new Uint8Array(1e6))", "MemoryExceeded", "16MiB"),
        ("const all = []; for (;;) try { all.push(new Array(1e5).fill(0)) } catch {}", "MemoryExceeded", "16MiB"),
        ("'x'.repeat(1e8).split('')", "MemoryExceeded", ""),
        ("await new Promise(() => {})", "NeverSettled", ""),
        ("for (;;) files.list()", "CallLimit", "20 calls"),
        ("1n", "ResultNotJson", ""),
        ("const a = {}; a.a = a; return a", "ResultNotJson", ""),
        ("({list: files.list()})", "ResultNotJson", "await it"),
        ("let a = 1; for (let n = 0; n < 120; n++) a = [a]; return a", "ResultNotJson", "nested"),
        ("'x'.repeat(1 << 20)", "ResultTooLarge", "limits.pass.result"),
        ("files.read({path: 'x'.repeat(1 << 18)})", "InvalidInput", "limits.pass.arguments"),
        ("throw 'x'.repeat(1e5)", "GuestThrew", "x[… cut …]x"),
        ("\n\nthrow new Error('x'.repeat(1e5) + 'end')", "GuestThrew", "xend (line 3)"),
        ("await files.list();\nawait files.read({path: 'gone'})", "OperationFailed", "(called at line 2)"),
        ("Math.ceil = () => 'x'; await sleep(1)", "BadResponse", "the sandbox failed"),
        ("files.raed({path: 'x'})", "UnknownOperation", "did you mean `files.read`"),
        ("files.read({path: 7})", "InvalidInput", "`path`"),
        ("files.read('a.js')", "InvalidInput", "it takes {path"),
        ("files.write({path: 'x', text: ''})", "Denied", "files = \"write\""),
        ("files.read({path: 'missing'})", "OperationFailed", "missing"),
    ] {
        let message = project.exec(source).fails(code);
        assert!(message.contains(says), "{source}: {message}");
    }
    assert_eq!(project.exec("1 + 1").result(), 2);
}

#[test]
fn nothing_of_one_pass_is_visible_in_the_next() {
    let dirty = "const seen = [globalThis.left ?? null, [].spoiled ?? null, Math.random()]; globalThis.left = 1; Array.prototype.spoiled = 1; return seen";
    let project = Project::of_scripts("", &[("dirty", "", dirty)]);
    let runs = project
        .exec("const all = []; for (const _ of [1, 2, 3]) all.push(await mesh.delegate({to: 'dirty'})); return all")
        .result();
    for run in runs.as_array().unwrap() {
        assert!(run[0].is_null() && run[1].is_null() && (0.0..1.0).contains(&run[2].as_f64().unwrap()), "{run}");
    }
    assert_ne!(runs[1][2], runs[2][2]);
}

#[test]
fn timers_fire_in_order_and_do_not_use_the_passs_time() {
    let project = Project::of_scripts("limits.pass.timeout = '1s'", &[]);
    let source = "const [began, order] = [Date.now(), []];
                  setTimeout(() => order.push('b'), 20); setTimeout((x) => order.push(x), 10, 'a'); clearTimeout(setTimeout(() => order.push('!')));
                  let ticks = 0; const ticker = setInterval(() => ++ticks === 3 && clearInterval(ticker), 1);
                  await sleep(1500);
                  return [order, ticks, Date.now() - began >= 1500]";
    assert_eq!(project.exec(source).result(), json!([["a", "b"], 3, true]));
}

#[test]
fn exec_reports_logs_and_calls_also_when_it_fails() {
    let project = Project::new();
    let ran = project
        .exec("console.log('a', {b: 1}, new Error('c')); await files.list(); await files.read({path: '../x'})")
        .exits(1)
        .json();
    assert_eq!(ran["logs"], json!(["a {\"b\":1} Error: c"]));
    assert_eq!(
        ran["calls"],
        json!([
            {"operation": "files.list", "error": null, "verdict": "allow", "effects": false},
            {"operation": "files.read", "error": "Denied", "verdict": "deny", "effects": false},
        ])
    );
    assert_eq!(
        (&ran["outcome"], &ran["usage"]),
        (&json!("failed"), &json!({"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}))
    );

    let flood = project.exec("for (let n = 0; n < 50000; n++) console.log(n)").exits(0).json();
    assert_eq!(
        (flood["logs"].as_array().unwrap().len(), &flood["logs"][2048], &flood["logs"][4096]),
        (4097, &json!("[the middle of the log was cut]"), &json!("49999"))
    );
    let plain = project.rhizo(&["exec", "-e", "console.log('aside'); return 'result'"]).exits(0).says("[exec] aside");
    assert_eq!(plain.stdout, "result\n");
}

#[test]
fn text_survives_the_trip_in_and_out() {
    let project = Project::of_scripts("", &[("echo", "", "task.input")]);
    let text = "é 😀 \u{2028} \"q\" \\ud800 `${x}` </script>";
    assert_eq!(project.run(&[text]).result(), text);
    let source = "return ['a\\0b', '😀'.slice(0, 1), new TextDecoder().decode(new TextEncoder().encode('é😀')), structuredClone({a: [new Date(0)]})]";
    assert_eq!(project.exec(source).result(), json!(["a\0b", "\u{fffd}", "é😀", {"a": ["1970-01-01T00:00:00.000Z"]}]));
}

#[test]
fn calls_that_were_not_awaited_still_finish() {
    let project = Project::new();
    project
        .rhizo(&[
            "exec",
            "--allow",
            "files=write",
            "-e",
            "for (let n = 0; n < 20; n++) files.write({path: `out/${n}`, text: ''})",
        ])
        .exits(0);
    assert_eq!(std::fs::read_dir(project.root().join("out")).unwrap().count(), 20);
}

#[test]
fn a_damaged_engine_cache_is_compiled_again() {
    let project = Project::new();
    std::fs::remove_file(project.home().join("cache")).unwrap();
    assert_eq!(project.exec("1").result(), 1);
    let cached = std::fs::read_dir(project.home().join("cache")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = std::fs::read(&cached).unwrap();
    bytes[100_000..200_000].fill(0xcc);
    std::fs::write(&cached, &bytes).unwrap();
    assert_eq!(project.exec("2").result(), 2);
    assert!(std::fs::read(&cached).unwrap() != bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiting_script_goes_on_beside_scripts_that_never_yield() {
    use rhizo::{Agent, Fleet, Outcome, WaitsFor};

    use crate::support::embedded::{start, until_waiting};

    let patient = Agent::script("patient", "await mesh.receive({name: 'go'}); await sleep(1); return 'done'");
    let runaway = Agent::script("runaway", "for (;;) {}").concurrency(18);
    let fleet = Fleet::new().agent(patient).agent(runaway).limits(|limits| limits.pass.timeout *= 100);
    let mesh = start(fleet).await;
    let task = mesh.delegate("patient", ()).start().await.unwrap();
    until_waiting(&mesh, WaitsFor::Signal, 1).await;
    let mut runaways = Vec::new();
    for _ in 0..18 {
        runaways.push(mesh.delegate("runaway", ()).start().await.unwrap());
    }
    task.signal("go", ()).await.unwrap();
    assert_eq!(task.result::<String>().await.unwrap(), "done");
    for runaway in runaways {
        runaway.cancel().await.unwrap();
        assert_eq!(runaway.wait().await.unwrap().outcome, Outcome::Cancelled);
    }
}
