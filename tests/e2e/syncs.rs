//! When a run waits for the disk, as strace sees it. On macOS each such wait takes milliseconds.

use crate::support::{Project, RHIZO, Ran};

/// What a run does to the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    WriteLedger,
    SyncLedger,
    SyncFile,
    /// A draft takes the place of a file that the script writes.
    Replace,
}

fn steps_of(script: &str) -> Vec<Step> {
    let project = Project::of_scripts("", &[("a", "tools.files = 'write'", script)]);
    project.write("in", "text");
    let calls = "trace=fsync,fdatasync,pwrite64,renameat,renameat2";
    let traced = ["-f", "-y", "-s", "8", "-o", "../trace", "-e", calls, RHIZO, "run", "--trust", "go"];
    Ran::from(project.program("strace", &traced).output().unwrap()).exits(0);
    let step = |line: &str| match (line.contains("sync("), line.contains("ledger.db-wal>")) {
        (true, true) => Some(Step::SyncLedger),
        // A checkpoint, which may follow any commit.
        (true, false) if line.contains("ledger.db>") => Some(Step::SyncLedger),
        (true, false) => Some(Step::SyncFile),
        (false, true) => Some(Step::WriteLedger),
        (false, false) if line.contains("renameat") && line.contains("\"written") => Some(Step::Replace),
        (false, false) => None,
    };
    project.read("../trace").lines().filter_map(step).collect()
}

fn syncs(steps: &[Step]) -> usize {
    steps.iter().filter(|step| matches!(step, Step::SyncLedger | Step::SyncFile)).count()
}

/// What a first run may take besides, to make its keys and ledger, and for the ledger's checkpoints.
const SPARE: usize = 50;

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn a_write_takes_three_syncs_and_follows_that_of_the_ledger_as_seen_from_outside() {
    let steps = steps_of("for (let n = 0; n < 100; n++) await files.write({path: `written${n % 7}`, text: `${n}`})");
    assert!((300..=300 + SPARE).contains(&syncs(&steps)), "{}", syncs(&steps));
    let between: Vec<_> = steps.split(|step| *step == Step::Replace).collect();
    assert_eq!(between.len(), 101);
    for before in &between[..100] {
        assert!(before.ends_with(&[Step::SyncLedger, Step::SyncFile]), "{before:?}");
    }
    assert_eq!(between[100].iter().rfind(|step| **step != Step::SyncFile), Some(&Step::SyncLedger));
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn a_read_takes_no_sync_as_seen_from_outside() {
    let steps = steps_of("for (let n = 0; n < 200; n++) await files.read({path: 'in'})");
    assert!((1..=SPARE).contains(&syncs(&steps)), "{}", syncs(&steps));
}
