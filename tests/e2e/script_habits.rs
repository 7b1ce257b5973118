//! JavaScript as models and people write it out of habit, and what a model is then shown.

use serde_json::{Value, json};

use crate::support::{
    Project, Ran, kill,
    model_server::{ModelServer, answer, calls},
    wait_until,
};

const SECRET: &str = "sk-very-secret";

/// `echo` replies at once, and `slow` never does.
fn project() -> Project {
    let project = Project::of_scripts("", &[("echo", "", "task.input"), ("slow", "", "await sleep(1e7)")]);
    project.write("in", "text");
    project
}

fn exec(project: &Project, code: &str) -> Ran {
    project.rhizo(&["exec", "--json", "--trust", "--allow", "files=write", "-e", code])
}

fn logs(ran: &Ran) -> String {
    serde_json::from_value::<Vec<String>>(ran.json()["logs"].take()).unwrap().join("\n")
}

/// What a model whose key is [`SECRET`] is shown of one `execute`, which must be within `budget`.
fn shown(project: &Project, budget: usize, code: &str) -> Value {
    let server = ModelServer::start([calls(&[("execute", json!({ "code": code }))]), answer("ok")]);
    let fleet = format!(
        "limits.pass.output = '{budget}B'\n[models.m]\napi = 'openai-chat'\nbase_url = '{}'\nname = 'm'\napi_key_env = 'KEY'\n\
         [agents.a]\nmodel = 'm'\ntools = {{ files = 'write' }}",
        server.url
    );
    project.write("rhizo.toml", fleet);
    Ran::from(project.command(&["run", "--trust", "go"]).env("KEY", SECRET).output().unwrap()).exits(0);
    let text = server.results(1).remove(0);
    assert!(text.len() <= budget && !text.contains(SECRET), "{text}");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn async_work_that_is_not_awaited_runs_to_its_end() {
    let project = project();
    let copy = "const {text} = await files.read({path: 'in'}); await files.write({path: 'out', text})";
    let main = |first: &str| format!("async function main() {{ {first}; {copy} }}\nmain();");
    let timeout = "new Promise((_, reject) => setTimeout(reject, 1e7))";
    for source in [
        main(""),
        main("await sleep(2100)"),
        main("await new Promise((resolve) => setTimeout(resolve, 2100))"),
        main("await mesh.delegate({to: 'echo'}).catch(() => {})"),
        main("await new Promise((done) => { const id = setInterval(() => { clearInterval(id); done() }, 5) })"),
        main("setInterval(() => files.list(), 1); await sleep(20)"),
        main("await Promise.race([files.list(), sleep(1e7)]); await sleep(5)"),
        main(&format!("await Promise.race([files.list(), {timeout}]); await mesh.delegate({{to: 'echo'}})")),
        main(&format!("const limit = {timeout}; for (const _ of [1, 2, 3]) await Promise.race([files.list(), limit])")),
        main(
            "const jobs = [5, 200].map(async (ms) => { await sleep(ms) }); await Promise.race(jobs); await Promise.all(jobs)",
        ),
        main("await Promise.race([(async () => { for (;;) await files.list() })(), sleep(20)])"),
        format!("const unused = 1; (async () => {{ {copy} }})();"),
        format!("const main = async () => {{ {copy} }}; main().catch(console.error); console.log('begun')"),
        format!("const all = [1, 2]; all.forEach(async () => {{ await sleep(5); {copy} }}); return 'done'"),
        format!("let n; setTimeout(async () => {{ {copy} }}, 10)"),
        "let n; files.read({path: 'in'}).then(({text}) => text).then((text) => files.write({path: 'out', text}))"
            .into(),
    ] {
        project.write("out", "");
        exec(&project, &source).exits(0);
        assert_eq!(project.read("out"), "text", "{source}");
    }
}

#[test]
fn a_throw_in_work_that_is_not_awaited_is_never_silent() {
    let project = project();
    let main = "async function main() {\n await files.list();\n throw new Error('oops') }\nmain()";
    assert_eq!(exec(&project, main).fails("GuestThrew"), "Error: oops (line 3)");
    let missing = "const main = async () => { await Promise.all([mesh.delegate({to: 'slow'}), files.read({path: 'gone'})]) }; main()";
    assert!(exec(&project, missing).fails("OperationFailed").contains("gone"));
    assert_eq!(logs(&exec(&project, &format!("{main}.catch(console.error)")).exits(0)), "Error: oops");
    assert!(logs(&exec(&project, &format!("{main}; return 1")).exits(0)).contains("caught: Error: oops (line 3)"));
    // On a busy machine the script ends before the read does, and the log then names the call.
    let said = logs(&exec(&project, "files.read({path: 'gone'}); await sleep(300)").exits(0));
    assert!(said.contains("gone") || said.contains("`files.read` ended with OperationFailed"), "{said}");
    // Nothing catches what `then` gives, and the script outlasts the read however busy the machine is.
    let unheard = "const read = files.read({path: 'gone'}); read.then(() => {}); await read.catch(() => {}); return 1";
    assert!(logs(&exec(&project, unheard).exits(0)).contains("gone"));
    let late = "const read = files.read({path: 'gone'}); await sleep(100); try { await read } catch {}";
    assert_eq!(logs(&exec(&project, late).exits(0)), "");
}

#[test]
fn what_a_pass_leaves_undone_is_named_and_does_not_keep_it() {
    let project = project();
    let cancelled = "`mesh.delegate` ended with Cancelled";
    for (source, named) in [
        ("const a = 1;\nasync function main() { await files.list() }", "`main` is declared and never called"),
        ("// Runs it.\nconst a = 1;\nconst run = async () => files.list();", "`run` is declared and never called"),
        ("let n;\nsetInterval(() => {}, 5)", "an interval that was still pending (set at line 2)"),
        ("let n; setTimeout(() => { throw 1 }, 1e7)", "a timeout that was still pending"),
        ("setTimeout(() => { throw 1 }, 500); return 1", "a timeout"),
        ("const tick = () => setTimeout(tick, 300); tick()", "a timeout"),
        ("let n; await Promise.race([files.list(), sleep(1e7)])", "a sleep"),
        ("let n; await Promise.any([files.list(), sleep(1e7).then(() => 1)])", "a sleep"),
        ("(async () => { for (;;) await sleep(1e4) })(); return 1", "a sleep"),
        ("let n; mesh.delegate({to: 'slow'})", cancelled),
        ("let n; mesh.delegate({to: 'slow'}).catch(() => {})", cancelled),
        (
            "let n; await Promise.race([Promise.all([1, 2].map(() => mesh.delegate({to: 'slow'}))), sleep(20)])",
            cancelled,
        ),
        ("mesh.delegate({to: 'slow'}).then(console.log); return 1", "the code that waits for `mesh.delegate`"),
        ("let n = 0; files.list().then(() => n++); return n", "returned before its async work had ended"),
    ] {
        let logs = logs(&exec(&project, source).exits(0));
        assert!(logs.contains(named), "{source}: {logs}");
    }
    for tidy in ["async function main() { await sleep(1) } await main()", "async function main() {}"] {
        assert_eq!(logs(&exec(&project, tidy).exits(0)), "", "{tidy}");
    }
}

/// A project whose `lead` was killed while it waited for `gate`, which now lets it through.
fn killed_at_gate(lead: &str) -> Project {
    let gate = "while (!(await files.glob({pattern: 'open'})).paths.length) await sleep(10)";
    let project = Project::of_scripts("", &[("lead", "tools = { files = 'write' }", lead), ("gate", "", gate)]);
    let child = project.spawn(&["run", "--trust", "--id", "key", "go"]);
    wait_until(|| project.count_events("session_started") == 2);
    kill(child);
    project.write("open", "");
    project
}

#[test]
fn a_main_that_was_not_awaited_is_resumed_with_the_same_random_values() {
    let project = killed_at_gate(
        "async function main() {
           const text = [crypto.randomUUID(), crypto.randomUUID(), crypto.getRandomValues(new Uint32Array(9))].join(' ');
           await files.write({path: 'before', text});
           await mesh.delegate({to: 'gate'});
           await files.write({path: 'after', text});
         }
         main();",
    );
    project.run(&["--id", "key", "go"]).exits(0);
    let text = project.read("before");
    assert_eq!(project.read("after"), text);
    assert_ne!(text[..36], text[37..73]);
    assert_ne!(project.exec("crypto.randomUUID()").result(), text[..36]);
}

#[test]
fn a_journal_without_an_edition_replays_under_the_rules_that_wrote_it() {
    let project = killed_at_gate(
        "await mesh.delegate({to: 'gate'});
         files.list().then(() => files.write({path: 'late', text: ''}));
         return [typeof URL, typeof crypto, 'a'.localeCompare('B'), (1000).toLocaleString('de'), typeof TextEncoder]",
    );
    project.ledger().execute(r#"UPDATE journal SET entry = replace(entry, ',"edition":2', '')"#, []).unwrap();
    let result = project.run(&["--id", "key", "go"]).result();
    assert_eq!(result, json!(["undefined", "undefined", 1, "1000", "function"]));
    assert!(!project.root().join("late").exists());
}

/// Each expression must give its value. Those of URLs and locales are Node's.
fn check(cases: &[(&str, Value)]) {
    let sources: Vec<&str> = cases.iter().map(|(source, _)| *source).collect();
    let results = Project::new().exec(&format!("return [{}]", sources.join(",\n"))).result();
    for (place, (source, wanted)) in cases.iter().enumerate() {
        assert_eq!(&results[place], wanted, "{source}");
    }
}

#[test]
fn urls_and_random_values_work_as_on_the_web() {
    check(&[
        ("new URL('https://a.example/?q=1').searchParams.get('q')", json!("1")),
        ("new URL('../c d?x#y', 'https://A.example:443/a/b/')", json!("https://a.example/a/c%20d?x#y")),
        ("new URL('http://u:p@bücher.example:81/').origin", json!("http://xn--bcher-kva.example:81")),
        (
            "Object.assign(new URL('http://a.example'), {protocol: 'https', port: 8, pathname: 'é', hash: 'h'}).href",
            json!("https://a.example:8/%C3%A9#h"),
        ),
        (
            "(url => (url.searchParams.set('a', 'b &c'), url.href))(new URL('http://a.example/?a=1&z=2&a=3'))",
            json!("http://a.example/?a=b+%26c&z=2"),
        ),
        (
            "((url, params = url.searchParams) => (url.search = 'k=v', [...params]))(new URL('http://a.example/?a'))",
            json!([["k", "v"]]),
        ),
        (
            "[URL.canParse('/a'), URL.parse('http://['), URL.canParse('a:' + 'a'.repeat(3e5))]",
            json!([false, null, false]),
        ),
        ("`${new URLSearchParams({a: 1, 'é': \"~'\"})}`", json!("a=1&%C3%A9=%7E%27")),
        ("Object.fromEntries(new URLSearchParams('?a=%zz+%ff&&b==c'))", json!({"a": "%zz \u{fffd}", "b": "=c"})),
        (
            "/^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$/.test(crypto.randomUUID())",
            json!(true),
        ),
        ("new Set(crypto.getRandomValues(new Uint8Array(20000))).size", json!(256)),
        ("atob(btoa('hé'))", json!("hé")),
        ("(globalThis.crypto = 1, crypto)", json!(1)),
    ]);
    let message = Project::new().exec("\nnew URL('/a')").fails("GuestThrew");
    assert_eq!(message, "TypeError: Invalid URL: relative URL without a base (line 2)");
}

#[test]
fn a_locale_or_an_option_is_honoured_or_named_in_an_error() {
    check(&[
        ("['a10', 'a2'].sort((a, b) => a.localeCompare(b, 'en', {numeric: true}))", json!(["a2", "a10"])),
        ("[...'fBéa_Ab1'].sort((a, b) => a.localeCompare(b)).join('')", json!("_1aAbBéf")),
        (
            "['base', 'accent', 'case'].map((sensitivity) => 'a'.localeCompare('Á', undefined, {sensitivity}))",
            json!([0, -1, -1]),
        ),
        ("['v1.10', 'v1.9'].sort(new Intl.Collator('en', {numeric: true}).compare)", json!(["v1.9", "v1.10"])),
        (
            "[1234567.8915, -1000n, [1e3, 2e3]].map((n) => n.toLocaleString())",
            json!(["1,234,567.892", "-1,000", "1,000,2,000"]),
        ),
        ("(-1234.005).toLocaleString('en-US', {style: 'currency', currency: 'USD'})", json!("-$1,234.01")),
        ("Intl.NumberFormat('en', {style: 'percent', minimumFractionDigits: 1}).format(0.5)", json!("50.0%")),
        ("new Date(0).toLocaleString('en-US', {timeZone: 'UTC'})", json!("1/1/1970, 12:00:00 AM")),
    ]);
    let project = Project::new();
    for (source, named) in [
        ("new Date().toLocaleString('en-US', {timeZone: 'Asia/Tokyo'})", "`timeZone`"),
        ("new Date().toLocaleDateString(undefined, {month: 'long'})", "`month`"),
        ("new Date().toLocaleTimeString('en-GB')", "`en-GB`"),
        ("'ä'.localeCompare('z', 'sv')", "`sv`"),
        ("'a'.localeCompare('b', 'en', {ignorePunctuation: true})", "`ignorePunctuation`"),
        ("[1].toLocaleString('de-DE')", "`de-DE`"),
        ("(1).toLocaleString('en', {notation: 'compact'})", "`notation`"),
        ("'I'.toLocaleLowerCase('tr')", "`tr`"),
        ("new Intl.RelativeTimeFormat('en')", "`Intl.RelativeTimeFormat`"),
    ] {
        let message = project.exec(source).fails("GuestThrew");
        assert!(message.contains(named), "{source}: {message}");
    }
    assert!(logs(&project.exec("'ß'.localeCompare('t')").exits(0)).contains("by code point"));
}

#[test]
fn a_variable_that_hides_a_module_is_pointed_out() {
    let project = Project::new();
    let message = project.exec("const files = await files.glob({pattern: '*'})").fails("GuestThrew");
    let hint = "a variable hides the module `files`, so rename the variable";
    assert_eq!(message, format!("ReferenceError: files is not initialized (line 1); {hint}"));
    for (source, is_hinted) in [
        ("var files = await files.glob({pattern: '*'})", true),
        (
            "const {paths: files} = await catalog.list().then(() => ({paths: ['a']}));\nawait files.read({path: files[0]})",
            true,
        ),
        ("async function all(files) { await files.read({}) } await all([])", true),
        ("const other = other.length", false),
        ("const files = [null]; files.map((file) => file.name)", false),
        ("const none = null; await files.read({path: none.path})", false),
    ] {
        let message = project.exec(source).fails("GuestThrew");
        assert_eq!(message.contains("hides"), is_hinted, "{source}: {message}");
    }
}

#[test]
fn a_model_can_tell_which_writes_ran_which_failed_and_which_never_began() {
    let code = format!(
        "const path = (n) => n === 40 ? '../out' : `out/${{n}}`;
         await Promise.all(Array.from({{length: 130}}, (_, n) => files.write({{text: '{SECRET}'.repeat(500) + n, path: path(n)}})))"
    );
    for budget in [65536, 4096] {
        let project = Project::new();
        let shown = shown(&project, budget, &code);
        let paths = |ended: &str| -> Vec<String> {
            let groups = shown["calls"].as_array().unwrap().iter().filter(|group| group["ended"] == ended);
            let inputs = groups.flat_map(|group| group["inputs"].as_array().unwrap());
            inputs.map(|input| input["path"].as_str().unwrap().to_owned()).collect()
        };
        assert_eq!(paths("Denied"), ["../out"]);
        assert!(paths("ok").iter().all(|path| project.root().join(path).exists()));
        assert!(paths("never began").iter().all(|path| !project.root().join(path).exists()));
        assert!(!paths("never began").is_empty() && paths("ok").len() + paths("never began").len() == 129, "{shown}");
        let sql = "SELECT kind FROM events WHERE kind ->> 'event' = 'pass_ended'";
        let event: String = project.ledger().query_row(sql, [], |row| row.get(0)).unwrap();
        assert!(event.contains("files.write") && !event.contains("out/"), "{event}");
    }
    let unheard = shown(&Project::new(), 1000, "for (const path of ['a', '../b']) files.write({path, text: ''})");
    assert_eq!(unheard["calls"][1]["inputs"], json!([{"path": "../b", "text": ""}]), "{unheard}");
}

#[test]
fn what_is_too_long_for_a_model_keeps_its_shape_and_both_ends() {
    let project = Project::new();
    let has_both_ends = |text: &Value| {
        let text = text.as_str().unwrap();
        text.contains("first") && text.contains("[… cut …]") && text.contains("last")
    };
    let long = "'first' + '€'.repeat(1e6) + 'last'";
    let code = format!(
        "for (let n = 0; n < 50000; n++) console.log(n);
         return {{stdout: {long}, rows: Array.from({{length: 5000}}, (_, n) => ({{n}})), exit_code: 1}}"
    );
    let cut = shown(&project, 2000, &code);
    assert_eq!((&cut["truncated"], &cut["result"]["exit_code"]), (&json!(true), &json!(1)));
    assert!(has_both_ends(&cut["result"]["stdout"]), "{cut}");
    let rows = cut["result"]["rows"].as_array().unwrap();
    assert_eq!((&rows[0], rows.last().unwrap()), (&json!({"n": 0}), &json!({"n": 4999})));
    assert!(rows.contains(&json!(format!("[… {} items cut …]", 5001 - rows.len()))), "{cut}");
    let logs = cut["logs"].as_array().unwrap();
    assert_eq!((&logs[0], logs.last().unwrap()), (&json!("0"), &json!("49999")));

    assert!(has_both_ends(&shown(&project, 2000, &format!("console.log({long})"))["logs"][0]));
    assert!(has_both_ends(&shown(&project, 2000, &format!("throw new Error({long})"))["error"]["message"]));
}
