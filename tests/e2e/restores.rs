//! State folders that are restored from a backup, alone and in a mesh of real processes.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use rhizo::{Agent, ErrorCode, Fleet, InDoubt, Mesh};
use serde_json::{Value, json};

use crate::{
    nodes::{LISTEN, node},
    state_folders::{ACTOR, copy},
    support::{
        Project,
        service::Service,
        wait_until,
        worktrees::{repository, running, writing},
    },
};

const WORKER: (&str, &str, &str) = ("worker", "remote = true\nconcurrency = 8\ntools.files = 'write'", ACTOR);

/// The ways to put a backup back, from the one that leaves most traces to the one that leaves none.
#[derive(Clone, Copy, Debug)]
enum Restore {
    InPlaceOfTheFolder,
    OverTheFiles,
    AsASnapshot,
}

impl Project {
    fn backup(&self) -> PathBuf {
        self.root().with_file_name("backup")
    }

    fn stop(&self, service: Service) {
        self.report(&["down", "--grace", "0s"]);
        drop(service);
    }

    fn back_up(&self, service: Service) -> Service {
        self.stop(service);
        copy(&self.state(), &self.backup());
        self.up()
    }

    fn restore(&self, how: Restore) {
        let state = self.state();
        match how {
            Restore::InPlaceOfTheFolder => fs::remove_dir_all(&state).unwrap(),
            Restore::OverTheFiles => {}
            Restore::AsASnapshot => {
                let files = fs::read_dir(&state).unwrap().map(|entry| entry.unwrap().path());
                files.filter(|path| path.is_file() && !path.ends_with("ledger.db")).for_each(|path| {
                    fs::remove_file(path).unwrap();
                });
            }
        }
        copy(&self.backup(), &state);
    }

    /// Waits until it has noticed a rollback and has heard from every peer.
    fn caught_up(&self) -> Value {
        wait_until(|| self.report(&["state"])["rollback"]["awaited_nodes"] == json!([]));
        self.report(&["state"])["rollback"].take()
    }

    fn has_open(&self, count: usize) {
        wait_until(|| self.report(&["ps"])["sessions"].as_array().unwrap().len() == count);
    }

    fn has_sent_all(&self) {
        let is_clear = |node: &Value| node["backlog"] == 0 || node["revoked"] == true;
        wait_until(|| self.report(&["node", "list"])["nodes"].as_array().unwrap().iter().all(is_clear));
    }
}

#[test]
fn alone_a_restored_node_holds_its_open_work_until_the_operator_says() {
    for (how, word) in [(Restore::InPlaceOfTheFolder, "--cancel"), (Restore::OverTheFiles, "--resume")] {
        let project = Project::of_scripts("", &[WORKER]);
        let service = project.up();
        let task = project.detach(&["--id", "key", "gated"]);
        let service = project.back_up(service);
        project.write("open", "");
        project.report(&["wait", "key"]);
        assert_eq!(project.report(&["state"])["rollback"], Value::Null, "a restart is no rollback");
        project.stop(service);

        project.restore(how);
        project.run(&["--id", "key", "gated"]).says("restored from a backup").fails("OutcomeUnknown");
        project.rhizo(&["--json", "resume", "--trust"]).fails("OutcomeUnknown");
        let _service = project.up();
        assert_eq!(project.run(&["new"]).result(), "new");
        assert_eq!(project.waiting_for("rollback")["task"], task);
        assert_eq!(project.caught_up()["in_doubt"], json!([task]));
        assert_eq!(project.read("acted"), "gated\nnew\n", "{how:?}");

        project.rhizo(&["state", "accept"]).exits(2).says("--resume or --cancel");
        project.report(&["state", "accept", word]);
        let report = project.rhizo(&["--json", "wait", "key"]).json();
        if word == "--cancel" {
            assert_eq!([&report["outcome"], &report["error"]["may_have_run"]], [&json!("cancelled"), &json!(true)]);
        } else {
            assert_eq!(report["result"], "gated");
        }
        project.rhizo(&["state", "accept", word]).exits(2).says("no rollback");
    }
}

#[test]
fn a_restored_worker_repeats_nothing_and_leaves_no_task_hanging() {
    let (desk, shop) = (node("desk", LISTEN, &[]), node("shop", LISTEN, &[WORKER]));
    let _desk = desk.up();
    let service = shop.join(&desk);
    desk.knows("worker@shop");
    desk.detach(&["--to", "worker", "--id", "done", "gated and done"]);
    shop.has_open(1);
    let service = shop.back_up(service);
    shop.write("open", "");
    desk.report(&["wait", "done"]);
    fs::remove_file(shop.root().join("open")).unwrap();
    let lost = desk.detach(&["--to", "worker", "--id", "lost", "gated and lost"]);
    shop.has_open(1);
    desk.has_sent_all();
    shop.stop(service);

    shop.restore(Restore::InPlaceOfTheFolder);
    shop.write("open", "");
    shop.rhizo(&["state", "accept", "--resume"]).exits(2).says("yet to catch up with desk");
    let _shop = shop.up();
    assert_eq!(shop.caught_up()["in_doubt"], json!([lost]));
    desk.detach(&["--to", "worker", "--id", "new", "new"]);
    shop.has_open(2);
    assert_eq!(shop.read("acted"), "gated and done\n");

    shop.report(&["cancel", &lost]);
    shop.report(&["state", "accept"]);
    assert_eq!(desk.report(&["wait", "new"])["result"], "new");
    assert_eq!(desk.rhizo(&["--json", "wait", "lost"]).json()["error"]["may_have_run"], true);
    assert_eq!(desk.report(&["wait", "done"])["result"], "gated and done");
    assert_eq!(shop.read("acted"), "gated and done\nnew\n");
    [&desk, &shop].iter().for_each(|project| drop(project.report(&["audit", "verify"])));
}

#[test]
fn a_sender_gets_its_lost_reply_again_though_only_its_peer_can_tell_of_the_rollback() {
    let (shop, desk) = (node("shop", LISTEN, &[WORKER]), node("desk", "", &[]));
    let _shop = shop.up();
    let service = desk.join(&shop);
    desk.detach(&["--to", "worker", "--id", "key", "gated"]);
    shop.has_open(1);
    desk.has_sent_all();
    let service = desk.back_up(service);
    shop.write("open", "");
    desk.report(&["wait", "key"]);
    shop.has_sent_all();
    desk.stop(service);
    assert_eq!(desk.count_events("rollback_noticed") + shop.count_events("rollback_noticed"), 0);

    desk.restore(Restore::AsASnapshot);
    let _desk = desk.up();
    desk.caught_up();
    assert!(desk.rhizo(&["logs"]).stdout.contains("a peer has an acknowledgement"));
    assert_eq!(desk.report(&["wait", "key"])["result"], "gated");
    assert_eq!(shop.read("acted"), "gated\n");
}

#[test]
fn a_restored_owner_serves_no_node_that_it_had_revoked_and_knows_one_that_had_joined() {
    let owner = node("owner", LISTEN, &[WORKER]);
    let [friend, gone, late] = ["friend", "gone", "late"].map(|name| node(name, "", &[]));
    let service = owner.up();
    let (of_friend, of_gone) = (friend.join(&owner), gone.join(&owner));
    gone.knows("worker@owner");
    gone.stop(of_gone);
    let ticket = owner.invite();
    let service = owner.back_up(service);
    owner.report(&["node", "revoke", "gone"]);
    late.rhizo(&["node", "join", &ticket]).exits(0);
    wait_until(|| friend.node_named("late") != Value::Null);
    friend.stop(of_friend);
    owner.stop(service);

    // The revoked node has heard nothing, and is the first to call.
    owner.restore(Restore::InPlaceOfTheFolder);
    let (_owner, _gone) = (owner.up(), gone.up());
    gone.detach(&["--to", "worker", "from gone"]);
    owner.waiting_for("rollback");
    owner.rhizo(&["state", "accept", "--resume"]).exits(2).says("friend");
    Project::new().rhizo(&["node", "join", &ticket]).exits(2).says("ask for a new ticket");

    let (_friend, _late) = (friend.up(), late.up());
    owner.caught_up();
    owner.report(&["state", "accept", "--resume"]);
    assert_eq!(owner.node_named("gone")["revoked"], true);
    assert_eq!(late.run(&["--to", "worker", "from late"]).result(), "from late");
    assert_eq!(owner.read("acted"), "from late\n");
    owner.report(&["audit", "verify"]);
}

#[test]
fn an_agent_that_was_replaced_after_the_backup_can_be_reached_again() {
    let (desk, shop) = (node("desk", LISTEN, &[]), node("shop", LISTEN, &[WORKER]));
    let _desk = desk.up();
    let service = shop.join(&desk);
    desk.knows("worker@shop");
    let service = shop.back_up(service);
    shop.report(&["agent", "remove", "worker"]);
    shop.stop(service);
    let service = shop.up();
    shop.has_sent_all();
    shop.stop(service);

    shop.restore(Restore::OverTheFiles);
    let _shop = shop.up();
    shop.caught_up();
    shop.report(&["state", "accept"]);
    shop.has_sent_all();
    assert_eq!(desk.run(&["--to", "worker", "again"]).result(), "again");
    [&desk, &shop].iter().for_each(|project| drop(project.report(&["audit", "verify"])));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_embedder_is_told_of_a_rollback_and_decides() {
    let scratch = tempfile::TempDir::new().unwrap();
    let (state, backup) = (scratch.path().join("state"), scratch.path().join("backup"));
    let runs = Arc::new(AtomicU32::new(0));
    let counted = runs.clone();
    let counting = Agent::handler("worker", move |_, (): ()| {
        let run = counted.fetch_add(1, Ordering::SeqCst) + 1;
        async move { Ok(run) }
    });
    let waiting = Agent::handler("worker", async |_, (): ()| std::future::pending::<Result<u32, _>>().await);
    let start = |agent: Agent, folder| Mesh::builder(Fleet::new().agent(agent.replay_safe())).state_dir(folder).start();

    let mesh = start(waiting, &state).await.unwrap();
    let task = mesh.delegate("worker", ()).key("key").start().await.unwrap().id();
    mesh.shutdown().await.unwrap();
    copy(&state, &backup);

    let mesh = start(counting, &backup).await.unwrap();
    assert_eq!(mesh.rollback().unwrap().unwrap().in_doubt, [task]);
    let held = mesh.delegate("worker", ()).key("key").result::<u32>().await.unwrap_err();
    assert_eq!((held.code, runs.load(Ordering::SeqCst)), (ErrorCode::OutcomeUnknown, 0));
    mesh.accept_rollback(InDoubt::Resume).await.unwrap();
    assert_eq!(mesh.delegate("worker", ()).key("key").result().await, Ok(1));
    assert_eq!(mesh.rollback(), Ok(None));
    mesh.shutdown().await.unwrap();
}

#[test]
fn a_restore_takes_no_finished_work_off_a_branch_and_a_worktree_that_git_has_forgotten_is_found() {
    let project = repository("");
    let source = format!(
        "await (async () => {{ {} }})(); await user.ask({{question: '?'}}); {}",
        running("echo 1 > one.txt && git add . && git commit -qm One"),
        writing("two.txt", "2")
    );
    let service = project.up();
    project.detach(&["--id", "k", &source]);
    let asked = project.inbox(1).remove(0);
    let service = project.back_up(service);
    project.decide("answer", &asked, &["yes"]).exits(0);
    project.report(&["wait", "k"]);
    project.stop(service);

    project.restore(Restore::InPlaceOfTheFolder);
    let service = project.up();
    project.report(&["state", "accept", "--cancel"]);
    project.stop(service);
    project.merge(&["k"]).exits(0);
    assert_eq!(project.read("one.txt") + &project.read("two.txt"), "1\n2");

    project.rhizo(&["gc"]).exits(0);
    project.git(&["reset", "-q", "--hard", "HEAD@{1}"]);
    assert_eq!(project.branches(), [] as [&str; 0]);
    project.restore(Restore::InPlaceOfTheFolder);
    let _service = project.up();
    project.report(&["state", "accept", "--resume"]);
    project.decide("answer", &project.inbox(1)[0], &["yes"]).exits(0);
    project.report(&["wait", "k"]);
    project.merge(&["k"]).exits(0);
    assert_eq!(project.read("one.txt") + &project.read("two.txt"), "1\n2");
}
