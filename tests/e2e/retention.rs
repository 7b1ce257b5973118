//! `gc` on the ledger, and ledgers that must be left alone.

use std::fs;

use serde_json::json;

use crate::service::{ASK, fleet};

#[test]
fn gc_forgets_finished_work_but_not_its_keys_nor_what_is_open() {
    let project = fleet();
    let _service = project.up();
    let once = "await files.write({path: 'n', text: await mesh.delegate({to: 'helper', input: 'return `secret`'})})";
    project.run(&["--id", "k", once]).exits(0);
    let open = project.detach(&[&format!("await mesh.delegate({{to: 'helper', input: '1'}}); {ASK}")]);
    let asked = project.inbox(1).remove(0);
    assert_eq!([&["gc"][..], &["gc", "--older-than", "0s"]].map(|args| project.report(args)["pruned"].take()), [0, 2]);
    let holding = "SELECT count(*) FROM mail WHERE instr(bytes, CAST('secret' AS BLOB))";
    assert_eq!(project.ledger().query_row(holding, [], |row| row.get::<_, u32>(0)), Ok(0));

    project.write("n", "mine");
    assert!(project.run(&["--id", "k", once]).exits(2).fails("KeyConflict").contains("pruned"));
    project.run(&["--id", "k"]).fails("UnknownTask");
    project.decide("answer", &asked, &["yes"]).exits(0);
    assert_eq!((project.report(&["wait", &open])["result"].take(), project.read("n")), (json!("yes"), "mine".into()));
    assert_eq!(project.report(&["tasks"])["tasks"].as_array().unwrap().len(), 1);
    assert_eq!(project.report(&["audit", "verify"])["tasks"], 2);
}

#[test]
fn a_newer_damaged_or_foreign_ledger_is_refused_and_not_written_to() {
    let project = fleet();
    project.run(&["1"]).exits(0);
    let path = project.state().join("ledger.db");
    let whole = fs::read(&path).unwrap();
    let changed = |sql: &str| {
        fs::write(&path, &whole).unwrap();
        project.ledger().execute_batch(sql).unwrap();
        fs::read(&path).unwrap()
    };
    let mut holed = whole.clone();
    holed[whole.len() / 2 / 4096 * 4096..][..4096].fill(7);
    for (bytes, problem) in [
        (changed("PRAGMA user_version = 99"), "a newer Rhizo"),
        (changed("PRAGMA user_version = 0"), "some other program"),
        (whole[..whole.len() / 2].to_vec(), "is damaged"),
        (holed, "is damaged"),
        (b"words".repeat(1000), "is damaged"),
    ] {
        fs::write(&path, &bytes).unwrap();
        for args in [&["run", "--trust", "1"][..], &["up", "-d", "--trust"], &["gc"]] {
            project.rhizo(args).exits(1).says(problem);
        }
        assert!(
            project.rhizo(&["doctor"]).exits(1).stdout.contains(problem) && fs::read(&path).unwrap() == bytes,
            "{problem}"
        );
    }
}
