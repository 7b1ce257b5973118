//! Tasks that the service sends by itself.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rhizo::{Agent, Context, Fleet, Mesh, Outcome, Schedule};
use serde_json::{Value, json};

use crate::{
    hooks::listener,
    support::{Project, Ran, embedded::Log, service::Service, wait_until},
};

const NIGHTLY: &str = "[schedules.nightly]\ncron = '0 3 * * *'\ntimezone = 'Europe/Berlin'\ninput = 'tidy'";

impl Project {
    fn up_three_days_later(&self) -> Service {
        Service(Ran::from(self.ahead(&["up", "-d", "--trust"]).output().unwrap()).exits(0).json()["pid"].take())
    }

    fn roots(&self) -> Vec<Value> {
        self.report(&["tasks"])["tasks"].as_array().unwrap().clone()
    }
}

#[test]
fn a_nightly_run_that_needs_an_approval_is_told_of_outlasts_a_kill_and_has_one_result() {
    let listener = listener(200);
    let tomorrow = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 3600 + 12;
    let hook = |on| format!("[[hooks]]\non = '{on}'\nurl = '{}'", listener.url);
    let schedule = format!("[schedules.nightly]\ncron = '0 {} * * *'\ntimezone = 'UTC'\ninput = 'tidy'", tomorrow % 24);
    let script =
        "const ran = await shell.run({argv: ['sh', '-c', 'echo ran >> runs; cat runs'], escape: {justification: 'x'}});
                  return task.input + ' ' + ran.stdout";
    let settings = [schedule, hook("approval"), hook("task_ended")].join("\n");
    let project = Project::of_scripts(&settings, &[("janitor", "tools.shell = 'write'", script)]);
    let told =
        |event: &str| -> Vec<Value> { listener.requests().into_iter().filter(|it| it["event"] == event).collect() };

    let service = project.up();
    assert_eq!(project.report(&["ps"])["schedules"][0]["next"], tomorrow * 3_600_000);
    drop(service);
    // Three nights were missed.
    let service = project.up_three_days_later();
    wait_until(|| !told("approval").is_empty());
    let asked = told("approval")[0]["approval"].clone();
    assert_eq!((&asked["operation"], &asked["chain"]), (&json!("shell.run"), &json!(["janitor"])));
    drop(service);

    let _service = project.up_three_days_later();
    project.decide("approve", &asked, &[]).exits(0);
    wait_until(|| !told("task_ended").is_empty());
    let ended = told("task_ended").remove(0);
    assert_eq!((&ended["schedule"], &ended["report"]["result"]), (&json!("nightly"), &json!("tidy ran\n")));
    assert_eq!((project.roots().len(), project.read("runs")), (1, "ran\n".into()));
    assert!(told("approval").iter().all(|again| again["id"] == told("approval")[0]["id"]));
    let schedule = &project.report(&["ps"])["schedules"][0];
    assert_eq!(schedule["next"], (tomorrow + 72) * 3_600_000);
    assert_eq!((&schedule["last_task"], &schedule["last_outcome"]), (&ended["report"]["task"], &json!("completed")));
}

#[test]
fn a_run_is_skipped_while_the_last_is_open_unless_runs_may_overlap() {
    let schedules = "[schedules.lone]\nevery = '1s'\n[schedules.many]\nevery = '1s'\nto = 'b'\noverlap = true";
    let waits = "mesh.receive({name: 'go'})";
    let project = Project::of_scripts(schedules, &[("a", "", waits), ("b", "", waits)]);
    let _service = project.up();
    wait_until(|| project.count_events("schedule_skipped") >= 2);
    let sent_to = |agent: &str| project.roots().iter().filter(|task| task["to"] == agent).count();
    assert!(sent_to("a") == 1 && sent_to("b") >= 3);
    let open = project.report(&["ps"])["schedules"][0]["last_task"].take();
    project.rhizo(&["cancel", open.as_str().unwrap()]).exits(0);
    wait_until(|| sent_to("a") == 2);
}

#[test]
fn only_a_trusted_service_runs_schedules_and_it_follows_the_file() {
    let project = Project::of_scripts(&format!("{NIGHTLY}\ncatch_up = false"), &[("a", "", "task.input")]);
    project.rhizo(&["up", "-d"]).exits(2).says("schedules.nightly").says("starts work by itself");
    project.rhizo(&["ps"]).prints("0 3 * * * (Europe/Berlin)").prints("Schedules run only while the service does");
    drop(project.up());
    Ran::from(project.ahead(&["run", "--trust", "by hand"]).output().unwrap()).exits(0);
    assert_eq!(project.count_events("schedule_skipped"), 0);
    let _service = project.up_three_days_later();
    assert_eq!((project.count_events("schedule_skipped"), project.roots().len()), (1, 1));

    project.write("rhizo.toml", "[agents.a]\nscript = 'a.js'\n[schedules.often]\nevery = '1s'\ninput = { n = 1 }");
    wait_until(|| project.rhizo(&["ps"]).stderr.contains("need your trust"));
    project.rhizo(&["trust", "--yes"]).exits(0);
    wait_until(|| project.report(&["ps"])["schedules"][0]["last_outcome"] == "completed");
    assert_eq!(project.report(&["ps"])["schedules"].as_array().unwrap().len(), 1);
    assert_eq!(project.roots()[0]["preview"], r#"{"n":1}"#);
}

#[test]
fn a_clock_that_was_days_ahead_does_not_put_off_the_next_run() {
    let project = Project::of_scripts(NIGHTLY, &[("a", "", "1")]);
    let expected = project.report(&["ps"])["schedules"][0]["next"].take();
    drop(project.up_three_days_later());
    let _service = project.up();
    assert_eq!(project.report(&["ps"])["schedules"][0]["next"], expected);
}

#[test]
fn a_mistake_in_a_schedule_is_named_with_its_line() {
    for (table, problem) in [
        ("cron = '0 3 * *'", "rhizo.toml:2: `schedules.s.cron`"),
        ("cron = '0 3 * * * *'", "write minute, hour"),
        ("cron = '*/90 * * * *'", "use `every`"),
        ("cron = '0 0 30 2 *'", "it would never run"),
        ("cron = '@daily'\ntimezone = 'Berlin'", "rhizo.toml:3: `schedules.s.timezone`: no time zone is named"),
        ("cron = '@daily'\nevery = '1h'", "not both"),
        ("every = '5ms'", "at least \"1s\""),
        ("every = '1h'\nto = 'b'", "no agent is named `b`"),
        ("every = '1h'\ntimeout = '900d'", "raise `limits.timeout`"),
        ("every = '1h'\ncost_us = 1", "did you mean `cost_usd`"),
        ("input = 'x'", "say when it runs"),
    ] {
        Project::of_scripts(&format!("[schedules.s]\n{table}"), &[("a", "", "1")])
            .rhizo(&["trust"])
            .exits(2)
            .says(problem);
    }
}

#[tokio::test(start_paused = true)]
async fn a_schedule_in_rust_sends_its_task_at_each_interval() {
    let seen = Log::new();
    let log = seen.clone();
    let agent = Agent::handler("poller", move |_: Context, feed: String| {
        log.push(feed);
        async { Ok(()) }
    });
    let hourly = Schedule::every("hourly", Duration::from_secs(3600)).task("poller", "news");
    let mesh = Mesh::builder(Fleet::new().agent(agent.clone()).schedule(hourly)).in_memory().start().await.unwrap();
    tokio::time::sleep(Duration::from_secs(3 * 3600 + 60)).await;
    assert_eq!(seen.all(), ["news"; 3]);
    assert_eq!(mesh.records().schedules().unwrap()[0].last_outcome, Some(Outcome::Completed));

    let wrong = Schedule::cron("nightly", "0 3 * * *", "UTC").task("polar", "news");
    let refusal = Mesh::builder(Fleet::new().agent(agent).schedule(wrong)).in_memory().start().await.unwrap_err();
    assert!(refusal.message.starts_with("`schedules.nightly.to`: no agent is named `polar`"), "{refusal}");
}
