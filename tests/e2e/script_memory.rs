//! The memory that all of a node's scripts share.

use serde_json::json;

use crate::support::Project;

const FORTY: &str =
    "(await Promise.all(Array.from({length: 40}, (_, input) => mesh.delegate({to: 'large', input})))).join()";

#[test]
fn forty_scripts_of_55_mb_take_turns_within_the_default_limit() {
    let large = "const held = new Uint8Array(55e6).fill(task.input); await sleep(4000); return held.at(-1)";
    let project = Project::of_scripts("", &[("lead", "", FORTY), ("large", "concurrency = 40", large)]);
    let service = project.up();
    let all: Vec<_> = (0..40).map(|number| number.to_string()).collect();
    assert_eq!(project.run(&["--to", "lead", "go"]).result(), all.join(","));
    let status = std::fs::read_to_string(format!("/proc/{}/status", service.0)).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    // Together they hold 2.2 GB.
    assert!(peak_kib < 3 << 19, "{peak}");
}

#[test]
fn a_parent_gives_way_to_its_child_and_no_effect_is_repeated() {
    let nested = "const held = new Uint8Array(20e6).fill(1);
        await files.edit({path: 'log', old: 'end', new: `${task.input} end`});
        const below = task.input < 3 ? await mesh.delegate({to: 'nested', input: task.input + 1}) : 0;
        return below + held.at(-1)";
    let agents = [("nested", "tools = { files = 'write' }", nested)];
    let project = Project::of_scripts("[limits]\nscript_memory = '32MiB'", &agents);
    project.write("log", "end");
    assert_eq!(project.exec("mesh.delegate({to: 'nested', input: 1})").result(), json!(3));
    assert_eq!(project.read("log"), "1 2 3 end");
}

#[test]
fn a_script_that_needs_more_than_all_of_it_fails_alone() {
    let project =
        Project::of_scripts("[limits]\nscript_memory = '32MiB'", &[("a", "", "new Uint8Array(task.input).length")]);
    let both = "const sent = [55e6, 20e6].map((input) => mesh.delegate({to: 'a', input}));
        return (await Promise.allSettled(sent)).map((it) => it.value ?? `${it.reason.code}: ${it.reason.message}`)";
    let ended = project.exec(both).result();
    let error = ended[0].as_str().unwrap();
    assert!(
        error.starts_with("MemoryExceeded") && error.contains("32MiB") && error.contains("limits.script_memory"),
        "{error}"
    );
    assert_eq!(ended[1], 20_000_000);
}
