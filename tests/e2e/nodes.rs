//! A mesh of real processes on loopback.

use futures_util::StreamExt;
use rand::{Rng, SeedableRng};
use rhizo_schemas::{Frame, Item};
use serde_json::{Value, json};

use crate::support::{Project, broker::Broker, service::Service, wait_until};

const EVAL: &str = "return await (async () => {}).constructor(task.input)()";
pub(crate) const LISTEN: &str = "listen = '127.0.0.1:0'";

pub(crate) fn node(name: &str, network: &str, agents: &[(&str, &str, &str)]) -> Project {
    let project = Project::of_scripts(&format!("[node]\nname = '{name}'\n{network}"), agents);
    project.rhizo(&["trust", "--yes"]).exits(0);
    project
}

impl Project {
    pub(crate) fn invite(&self) -> String {
        self.rhizo(&["node", "invite"]).exits(0).stdout
    }

    pub(crate) fn join(&self, owner: &Project) -> Service {
        self.rhizo(&["node", "join", &owner.invite()]).exits(0);
        self.up()
    }

    pub(crate) fn node_named(&self, name: &str) -> Value {
        self.report(&["node", "list"])["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|node| node["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn knows(&self, agent: &str) {
        wait_until(|| self.report(&["ps"])["agents"].as_array().unwrap().iter().any(|it| it["name"] == agent));
    }
}

#[test]
fn a_laptop_joins_delegates_by_name_and_is_revoked() {
    let server = node("server", LISTEN, &[("builder", "remote = true", EVAL), ("private", "", "1")]);
    let laptop = Project::of_scripts("", &[("lead", "", EVAL)]);
    laptop.run(&["return 'alone'"]).exits(0);
    laptop.rhizo(&["node", "invite"]).exits(2).says("give it `listen` or `nats`");
    let (_service, ticket) = (server.up(), server.invite());
    laptop.write("rhizo.toml", laptop.read("rhizo.toml") + "delegates_to = ['builder']");
    laptop.rhizo(&["node", "join", &ticket[..60]]).exits(2).says("not a whole ticket");
    laptop.rhizo(&["node", "join", &ticket, "--name", "server"]).exits(2).says("another node is named");
    assert_eq!(laptop.report(&["node", "join", &ticket, "--name", "laptop"])["name"], "laptop");
    assert!(laptop.state().read_dir().unwrap().any(|entry| entry.unwrap().path().join("ledger.db").exists()));
    Project::new().rhizo(&["node", "join", &ticket]).exits(2).says("the ticket has been used");

    assert_eq!(laptop.run(&["--to", "builder", "return 6 * 7"]).result(), 42);
    let root = laptop
        .run(&["return mesh.delegate({to: 'builder', input: 'return mesh.delegate({to: `private`})'})"])
        .exits(0)
        .json();
    let there = server.report(&["trace", root["task"].as_str().unwrap()])["tasks"].take();
    assert_eq!(
        [&there[0]["from"], &there[1]["to"], &laptop.tasks()[1]["to"]],
        ["lead@laptop", "private", "builder@server"]
    );
    laptop.run(&["--to", "private", "1"]).fails("UnknownAgent");

    // The server's own grants and inbox govern its agents.
    let writing = ["--allow", "files=write", "--to", "builder", "await files.write({path: 'x', text: ''})"];
    laptop.run(&writing).fails("Denied");
    let dialling = laptop.up();
    let asking = laptop.detach(&["--to", "builder", "await user.ask({question: '?'})"]);
    assert_eq!(laptop.waiting_for("reply")["detail"], "builder@server");
    assert!(server.inbox(1)[0]["chain"] == json!(["builder"]) && server.node_named("laptop")["reachable"] == true);
    laptop.rhizo(&["node", "revoke", "server"]).exits(2).says("only the node with the owner's key");
    // It is away meanwhile, and so learns of it by being refused.
    drop(dialling);
    server.report(&["node", "revoke", "laptop"]);
    let _back = laptop.up();

    assert_eq!(laptop.rhizo(&["wait", "--json", &asking]).json()["outcome"], "undeliverable");
    assert!(server.inbox(0).is_empty());
    assert_eq!(laptop.node_named("laptop")["revoked"], true);
    assert!(server.count_events("node_refused") >= 3);
    for project in [&server, &laptop] {
        assert!(project.report(&["audit", "verify"])["mail"].as_u64() > Some(5));
    }
}

#[test]
fn nodes_that_joined_find_each_other_and_a_dead_one_delays_no_other() {
    let work = [("work", "remote = true", "return task.from")];
    let (a, b, c) = (node("a", LISTEN, &[("lead", "", EVAL)]), node("b", LISTEN, &work), node("c", "", &work));
    let (_a, of_b, _c) = (a.up(), b.join(&a), c.join(&a));
    assert_eq!(c.run(&["--to", "work", "1"]).result(), "operator");
    c.knows("work@b");
    assert_eq!(c.run(&["--to", "work@b", "1"]).result(), "operator@c");
    assert!(a.run(&["--to", "work", "1"]).fails("UnknownAgent").contains("work@b, work@c"));

    drop(of_b);
    let waiting = a.detach(&["--to", "work@b", "1"]);
    assert_eq!(a.run(&["--to", "work@c", "1"]).result(), "operator@a");
    assert_eq!(a.run(&["--to", "work@b", "--timeout", "300ms", "1"]).json()["outcome"], "undeliverable");
    assert!(a.node_named("b")["backlog"].as_u64() > Some(0));
    let _b = b.up();
    assert_eq!(a.report(&["wait", &waiting])["result"], "operator@a");
}

/// `RHIZO_DELEGATIONS` says how many. One node or the broker is killed in each hundred.
fn delegations_under_kills(network: &str, mut broker: Option<Broker>) {
    let roots = std::env::var("RHIZO_DELEGATIONS").map_or(600, |count| count.parse().unwrap()) / 100;
    let lead = "return Promise.all([...Array(100).keys()].map(n => mesh.delegate({to: n % 2 ? 'work@b' : 'work@c', input: task.input * 100 + n})))";
    let work = [("work", "remote = true", "await sleep(20); return task.input")];
    let nodes = [node("a", network, &[("lead", "", lead)]), node("b", network, &work), node("c", network, &work)];
    let mut services = [nodes[0].up(), nodes[1].join(&nodes[0]), nodes[2].join(&nodes[0])].map(Some);
    ["work@b", "work@c"].into_iter().for_each(|agent| nodes[0].knows(agent));
    let (mut random, places) = (rand_chacha::ChaCha8Rng::seed_from_u64(1), 3 + usize::from(broker.is_some()));
    for root in 0..roots {
        nodes[0].detach(&["--id", &root.to_string(), &root.to_string()]);
        let ended = 100 * root + random.random_range(1..90);
        wait_until(|| nodes[0].count_events("task_ended") > ended);
        match (root as usize % places, &mut broker) {
            (3, Some(broker)) => broker.restart(""),
            (place, _) => {
                services[place] = None;
                services[place] = Some(nodes[place].up());
            }
        }
    }
    for root in 0..roots {
        assert_eq!(
            nodes[0].report(&["wait", &root.to_string()])["result"],
            json!((100 * root..100 * root + 100).collect::<Vec<_>>())
        );
    }
    for worker in &nodes[1..] {
        assert_eq!(["task_opened", "work_ended"].map(|event| worker.count_events(event)), [50 * roots; 2]);
    }
    assert_eq!(nodes[0].count_events("task_ended"), 101 * roots);
    nodes.iter().for_each(|node| drop(node.report(&["audit", "verify"])));
}

#[test]
fn no_delegation_is_lost_or_doubled_while_nodes_are_killed() {
    delegations_under_kills(LISTEN, None);
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn no_delegation_is_lost_or_doubled_while_nodes_and_an_outside_broker_are_killed() {
    let mut broker = Broker::new();
    broker.restart("");
    delegations_under_kills(&format!("nats = '{}'", broker.url()), Some(broker));
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn an_outside_broker_is_reached_with_tls_and_a_password() {
    let mut broker = Broker::new();
    let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=broker \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        std::process::Command::new("openssl")
            .args(make.split_whitespace())
            .current_dir(&broker.folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    broker.restart("tls { cert_file: cert, key_file: key }\nauthorization { user: mesh, password: hunter22 }");
    let plain = format!("nats = '{}'\nnats_secret_env = 'SECRET'", broker.url());
    let network = format!("{plain}\nnats_ca = '{}/cert'", broker.folder.path().display());
    let (a, b) = (node("a", &network, &[("work", "remote = true", "7")]), node("b", &network, &[]));
    let with = |project: &Project, secret: &str, args: &[&str]| -> crate::support::Ran {
        project.command(args).env("SECRET", secret).output().unwrap().into()
    };
    let _service = Service(with(&a, "mesh:hunter22", &["up", "-d", "--json"]).exits(0).json()["pid"].take());
    let ticket = a.invite();
    with(&b, "mesh:wrong", &["node", "join", &ticket]).exits(1).says("authorization");
    with(&node("c", &plain, &[]), "mesh:hunter22", &["node", "join", &ticket]).exits(1).says("certificate");
    with(&b, "mesh:hunter22", &["node", "join", &ticket]).exits(0);
    assert_eq!(with(&b, "mesh:hunter22", &["run", "--to", "work"]).exits(0).stdout, "7\n");
}

#[test]
#[ignore = "needs the programs that tests/outside/run installs"]
fn an_outside_broker_with_little_storage_carries_mail() {
    let mut broker = Broker::new();
    broker.storage = "100MB";
    broker.restart("");
    let network = format!("nats = '{}'", broker.url());
    let owner = node("a", &network, &[("work", "remote = true", "7")]);
    let laptop = node("b", &network, &[]);
    let _service = owner.up();
    let _other = laptop.join(&owner);
    laptop.knows("work@a");
    assert_eq!(laptop.run(&["--to", "work"]).result(), 7);
}

#[test]
fn a_permission_for_a_task_is_not_for_what_another_node_sends_under_its_root() {
    let escape = "await shell.run({argv: ['uname'], escape: {justification: 'x'}});";
    let tools = "remote = true\ntools = { shell = 'write' }";
    let lead = format!("{escape} await mesh.delegate({{to: 'worker'}}); return mesh.delegate({{to: 'far'}})");
    let home = node("home", LISTEN, &[("lead", tools, &lead), ("worker", tools, &format!("{escape} return 'ran'"))]);
    let away = node("away", "", &[("far", "remote = true", "mesh.delegate({to: 'worker'})")]);
    let _service = home.up();
    let _other = away.join(&home);
    home.knows("far@away");
    away.knows("worker@home");

    let root = home.detach(&["--to", "lead"]);
    let first = home.inbox(1).remove(0);
    home.decide("approve", &first, &["--for-task"]).exits(0);
    let second = home.inbox(1).remove(0);
    assert_eq!((&second["root"], &second["chain"]), (&first["root"], &json!(["lead", "far", "worker"])));
    home.decide("deny", &second, &[]).exits(0);
    home.rhizo(&["wait", &root]).exits(1).says("was denied by the person");
}

#[test]
fn a_peer_gets_no_description_of_an_agent_that_is_not_remote() {
    let agents = [
        ("open", "remote = true\ndescription = 'For all'", "return mesh.delegate({to: 'inner'})"),
        ("inner", "description = 'Hush, at first'", "return mesh.delegate({to: 'echo@b'})"),
    ];
    let (a, b) = (node("a", LISTEN, &agents), node("b", "", &[("echo", "remote = true", "return task.from")]));
    let (_a, _b) = (a.up(), b.join(&a));
    a.knows("echo@b");
    assert_eq!(b.run(&["--to", "open"]).result(), "inner@a");
    a.write("rhizo.toml", a.read("rhizo.toml").replace("at first", "later"));
    a.report(&["agent", "add", "copy", "--template", "inner"]);
    a.report(&["agent", "remove", "copy"]);
    wait_until(|| a.node_named("b")["backlog"] == 0);

    assert!(a.rhizo(&["ps"]).stdout.contains("Hush, later") && b.rhizo(&["ps"]).stdout.contains("For all"));
    let records = |word: &str| -> u32 {
        let sql = "SELECT count(*) FROM member_records WHERE instr(bytes, CAST(? AS BLOB))";
        b.ledger().query_row(sql, [word], |row| row.get(0)).unwrap()
    };
    assert_eq!([records("inner"), records("Hush")], [2, 0]);
    for project in [&a, &b] {
        project.report(&["audit", "verify"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the programs that tests/outside/run installs"]
async fn a_second_client_of_an_outside_broker_reads_no_mail() {
    let mut broker = Broker::new();
    broker.restart("");
    let client = async_nats::connect(broker.url()).await.unwrap();
    let mut overheard = client.subscribe(">").await.unwrap();
    client.flush().await.unwrap();

    let network = format!("nats = '{}'", broker.url());
    let work = [("work", "remote = true\ndescription = 'hush-description'", "return task.input + ' hush-result'")];
    let (a, b) = (node("a", &network, &[]), node("b", &network, &work));
    let (_a, _b) = (a.up(), b.join(&a));
    a.knows("work@b");
    assert_eq!(a.run(&["--to", "work", "hush-input"]).result(), "hush-input hush-result");

    client.publish("end", "".into()).await.unwrap();
    let mut mails = 0;
    while let Some(message) = overheard.next().await.filter(|message| message.subject.as_str() != "end") {
        assert!(!String::from_utf8_lossy(&message.payload).contains("hush"), "{}", message.subject);
        mails += u32::from(message.subject.contains(".mail."));
    }
    assert!(mails >= 4, "{mails}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the programs that tests/outside/run installs"]
async fn behind_an_outside_broker_a_node_of_the_first_release_is_named_and_its_mail_waits() {
    let mut broker = Broker::new();
    broker.restart("");
    let (network, work) = (format!("nats = '{}'", broker.url()), [("work", "remote = true", "return task.from")]);
    let (a, b) = (node("a", &network, &work), node("b", &network, &work));
    let (of_a, of_b) = (a.up(), b.join(&a));
    a.knows("work@b");
    b.knows("work@a");
    let [key_a, key_b] = ["a", "b"].map(|name| a.node_named(name)["key"].as_str().unwrap().to_owned());
    drop(of_a);
    let from_b = b.detach(&["--to", "work@a"]);
    drop(of_b);

    // In place of `b`, do as the first release does: answer a ping with nothing, and send the outbox in clear text.
    let client = async_nats::connect(broker.url()).await.unwrap();
    let jetstream = async_nats::jetstream::new(client.clone());
    let stream = jetstream.stream_names().next().await.unwrap().unwrap();
    jetstream.get_stream(&stream).await.unwrap().purge().await.unwrap();
    let subject = |kind: &str, node: &str| format!("{}.{kind}.{node:.32}", stream.replace('-', "."));
    let mut pings = client.subscribe(subject("ping", &key_b)).await.unwrap();
    let answering = client.clone();
    let answering = tokio::spawn(async move {
        while let Some(ping) = pings.next().await {
            answering.publish(ping.reply.unwrap(), "".into()).await.unwrap();
        }
    });
    let sql = "SELECT item FROM outbox WHERE task IS NOT NULL";
    let item: Vec<u8> = b.ledger().query_row(sql, [], |row| row.get(0)).unwrap();
    let frame = Frame::Items { from: key_b.parse().unwrap(), items: vec![Item::decode(&item).unwrap()] }.encode();
    let only_part = [&[7; 16][..], &[0, 0, 0, 1], &frame].concat();
    client.publish(format!("{}.{key_b}", subject("mail", &key_a)), only_part.into()).await.unwrap();
    client.flush().await.unwrap();

    let _a = a.up();
    wait_until(|| a.rhizo(&["logs"]).stdout.contains("ClearText"));
    assert_eq!(a.count_events("task_opened"), 0);
    assert!(a.node_named("b")["problem"].as_str().unwrap().contains("upgrade Rhizo on that node"));
    a.run(&["--to", "new@b"]).exits(2).says("node `b`: it runs the first release");
    a.run(&["--to", "work@b", "--timeout", "5s"]).says("node `b`: it runs the first release");
    let from_a = a.detach(&["--to", "work@b"]);

    answering.abort();
    let _upgraded = b.up();
    assert_eq!(a.report(&["wait", &from_a])["result"], "operator@a");
    assert_eq!(b.report(&["wait", &from_b])["result"], "operator@b");
    assert_eq!([&a, &b].map(|project| project.count_events("work_ended")), [1, 1]);
}
