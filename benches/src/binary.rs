//! The `rhizo` command, from its start to its exit. It must be beside this program.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use rhizo::Fleet;
use serde_json::{Value, json};

use crate::{Outcome, durable, mail::echo, median, millis_since, processor_time, scaling::send_many};

fn command(folder: &Path, args: &[&str]) -> Outcome<Command> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name("rhizo"));
    command.args(args).current_dir(folder.join("project")).env("RHIZO_HOME", folder.join("home"));
    Ok(command)
}

fn run(folder: &Path, args: &[&str]) -> Outcome<Vec<u8>> {
    let output = command(folder, args)?.output()?;
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

/// The median of 21 times, in milliseconds.
fn timed<T>(step: impl Fn() -> Outcome<T>) -> Outcome<f64> {
    let time = |_| {
        let began = Instant::now();
        step().map(|_| millis_since(began))
    };
    Ok(median((0..21).map(time).collect::<Outcome<_>>()?))
}

pub(crate) fn start_to_exit(folder: &Path) -> Outcome {
    fs::create_dir_all(folder.join("project"))?;
    fs::write(folder.join("project/rhizo.toml"), "[agents.a]\nscript = 'a.js'")?;
    fs::write(folder.join("project/a.js"), "return task.input")?;
    assert_eq!(run(folder, &["run", "hello"])?, b"hello\n");
    Ok(json!({ "run_ms": timed(|| run(folder, &["run", "hello"]))? }))
}

/// The share of a processor that the service and 500 `rhizo wait` commands take together, while their task waits.
pub(crate) fn waiting_clients(folder: &Path) -> Outcome {
    fs::create_dir_all(folder.join("project"))?;
    fs::write(folder.join("project/rhizo.toml"), "[agents.a]\nscript = 'a.js'")?;
    fs::write(folder.join("project/a.js"), "return mesh.receive({name: 'go'})")?;
    let service: Value = serde_json::from_slice(&run(folder, &["up", "-d", "--json"])?)?;
    let measured = with_clients(folder, service["pid"].to_string());
    run(folder, &["down"])?;
    measured
}

fn with_clients(folder: &Path, service: String) -> Outcome {
    run(folder, &["run", "-d", "--id", "task"])?;
    let start = |_| Ok(command(folder, &["wait", "task"])?.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?);
    let clients: Vec<_> = (0..500).map(start).collect::<Outcome<_>>()?;
    let pids: Vec<String> = clients.iter().map(|client| client.id().to_string()).chain([service]).collect();
    let used = || pids.iter().map(processor_time).sum::<Outcome<f64>>();
    std::thread::sleep(Duration::from_secs(5));
    let before = used()?;
    std::thread::sleep(Duration::from_secs(10));
    let cores = (used()? - before) / 10e6;
    run(folder, &["signal", "task", "go"])?;
    for client in clients {
        let ended = client.wait_with_output()?;
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    }
    Ok(json!({ "cores": cores }))
}

/// With 100,000 finished tasks in the ledger.
pub(crate) async fn with_history(folder: &Path) -> Outcome {
    let without = start_to_exit(folder)?["run_ms"].take();
    let config: Value = serde_json::from_slice(&run(folder, &["config", "--json"])?)?;
    let mesh =
        durable(Fleet::new().agent(echo()), Path::new(config["state"].as_str().unwrap_or_default())).start().await?;
    send_many(&mesh, 100_000).await?;
    mesh.shutdown().await?;

    let mut ui = command(folder, &["ui"])?.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let url =
        ui.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()).transpose()?.unwrap_or_default();
    let dashboard = timed(|| first_page(&url));
    ui.kill().and_then(|()| ui.wait())?;
    let [ps, tasks, with] = [&["ps"][..], &["tasks"], &["run", "hello"]].map(|args| timed(|| run(folder, args)));
    Ok(
        json!({ "ps_ms": ps?, "tasks_ms": tasks?, "dashboard_ms": dashboard?, "run_ms": with?, "run_ms_without_history": without }),
    )
}

/// The page, and the requests that fill it. Their period holds every task.
fn first_page(url: &str) -> Outcome<()> {
    let (host, path) = url.trim_start_matches("http://").split_once('/').ok_or("the dashboard did not start")?;
    let headers = format!("Host: {host}\r\nAuthorization: Bearer {}\r\nConnection: close", path.trim_end_matches('/'));
    for (path, expected) in [
        (path, "<html"),
        ("v1/overview", "agents"),
        ("v1/approvals", "approvals"),
        ("v1/totals?since=1", "completed"),
        ("v1/tasks?since=1&limit=12", "completed"),
        ("v1/tasks?state=open", "tasks"),
    ] {
        let mut stream = TcpStream::connect(host)?;
        let mut response = String::new();
        stream.write_all(format!("GET /{path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut response)?;
        assert!(response.contains(expected), "{response}");
    }
    Ok(())
}
