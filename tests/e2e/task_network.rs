//! A task's own loopback and Unix sockets, and `hosts`. Every server here is one that these tests start on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{
    Project, Ran,
    shell::for_each_user,
    worktrees::{repository, running},
};

const OPEN: &str = "allow_unprotected = true";

/// An HTTP server of the host's, which answers with the request's first line.
struct Site {
    port: u16,
    visits: Arc<AtomicUsize>,
}

impl Site {
    fn start() -> Self {
        Self::with(|request| format!("served {request}").into())
    }

    /// Answers with the files of a folder instead.
    fn of_folder(folder: PathBuf) -> Self {
        Self::with(move |request| fs::read(folder.join(&request.split(' ').nth(1).unwrap()[1..])).unwrap())
    }

    fn with(body: impl Fn(&str) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let site = Self { port: listener.local_addr().unwrap().port(), visits: Arc::default() };
        let visits = site.visits.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                visits.fetch_add(1, Ordering::Relaxed);
                let head: Vec<String> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let _ = stream
                    .write_all(&[b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n".to_vec(), body(&head[0])].concat());
            }
        });
        site
    }

    fn visits(&self) -> usize {
        self.visits.load(Ordering::Relaxed)
    }
}

impl Project {
    /// All that a client prints which sends these bytes to the command's proxy.
    fn ask_proxy(&self, request: &str) -> String {
        let client = format!(
            "const proxy = require('net').connect(new URL(process.env.HTTPS_PROXY).port, '127.0.0.1'); proxy.write({}); proxy.pipe(process.stdout)",
            json!(request)
        );
        self.node(&client)
    }

    fn node(&self, source: &str) -> String {
        let result = self.shell("write", json!({ "argv": ["node", "--no-warnings", "-e", source] })).result();
        format!("{}{}", result["stdout"].as_str().unwrap(), result["stderr"].as_str().unwrap())
    }
}

fn getting(port: u16) -> String {
    format!(
        "require('net').connect({port}, '127.0.0.1').on('error', (it) => console.log(it.code)).end('GET /direct HTTP/1.0\\r\\n\\r\\n').pipe(process.stdout)"
    )
}

#[test]
fn two_tasks_use_one_port_and_neither_sees_the_others_server() {
    let script = "const serving = `require('http').createServer((_, it) => it.end(process.argv[1])).listen(8123, () => console.log('up'))`;
        const server = await shell.run({argv: ['node', '-e', serving, task.input], background: true});
        while (!(await shell.poll(server)).stdout) await sleep(20);
        const inner = task.input === 'outer' ? await mesh.delegate({to: 'a', input: 'inner'}) : '';
        return inner + (await shell.run({argv: ['node', '-e', `fetch('http://localhost:8123').then((it) => it.text()).then(console.log)`]})).stdout";
    for project in for_each_user(&format!("{OPEN}\n[agents.a]\nscript = 'a.js'\ntools.shell = 'write'")) {
        project.write("a.js", script);
        if project.promises("shares a private loopback") {
            assert_eq!(project.run(&["outer"]).result(), "inner\nouter\n");
        } else {
            assert_eq!(project.node(&getting(8123)), "EPERM\n");
        }
    }
}

#[test]
fn a_socket_of_the_tasks_own_works_by_any_name_and_none_of_the_hosts_does() {
    for settings in [OPEN.to_owned(), format!("{OPEN}\nnetwork = true")] {
        let project = Project::with_sandbox(&format!("{settings}\nread = ['~']"));
        let hosts = [project.root().join("host.sock"), project.users_home().join("host.sock")]
            .map(|path| UnixListener::bind(path).unwrap());
        let name = format!("rhizo-test-{}", project.marker());
        let unnamed = <std::os::unix::net::SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(&name);
        let hosts = hosts.into_iter().chain([UnixListener::bind_addr(&unnamed.unwrap()).unwrap()]);
        let hosts: Vec<UnixListener> = hosts.inspect(|listener| listener.set_nonblocking(true).unwrap()).collect();

        let server = "require('net').createServer((it) => it.end('own')).listen('own.sock', () => console.log('up'))";
        let client = format!(
            "const fs = require('fs'), home = process.env.HOME;
             fs.symlinkSync(home + '/host.sock', 'link.sock'); fs.symlinkSync(home + '/host.sock', process.env.TMPDIR + '/link.sock');
             fs.renameSync('host.sock', 'moved.sock');
             const reach = (path) => new Promise((resolve) => require('net').connect(path).on('data', resolve).on('error', () => resolve('no')));
             Promise.all(['own.sock', process.cwd() + '/own.sock', 'moved.sock', home + '/host.sock', 'link.sock', process.env.TMPDIR + '/link.sock', '\\0{name}']
                 .map(reach)).then((all) => console.log(all.join(' ')))"
        );
        let own = if project.promises("shares private Unix") { "own own" } else { "no no" };
        assert_eq!(project.between_commands(server, &client), format!("{own} no no no no no\n"));
        assert!(hosts.iter().all(|listener| listener.accept().is_err()));
    }
}

#[test]
fn with_no_network_an_install_fails_and_says_how_to_ask() {
    let project = Project::with_sandbox(OPEN);
    project.write("package.json", "{}");
    // The timeout only tells giving up from npm's retries, which take over a minute.
    let input = json!({ "command": "npm install --registry https://registry.invalid left-pad", "timeout_ms": 60_000 });
    let result = project.shell("write", input).result();
    let said = result["stderr"].as_str().unwrap();
    assert!(
        result["exit_code"] == 1 && said.contains("`escape`") && said.contains("`hosts` under [sandbox]"),
        "{result}"
    );
    assert_eq!(project.sh("echo fine")["stderr"], "");
}

#[test]
fn listed_hosts_are_reached_and_any_other_is_refused_with_advice() {
    let (listed, other) = (Site::start(), Site::start());
    for project in for_each_user(&format!("{OPEN}\nhosts = ['localhost:{}', '*.example.invalid']", listed.port)) {
        project.rhizo(&["exec", "-e", "1"]).exits(2).says("sandbox.hosts = ");
        if !project.promises("shares a private loopback") {
            assert!(
                project.shell("write", json!({ "command": "true" })).fails("SandboxUnavailable").contains("`hosts`")
            );
            continue;
        }
        let port = listed.port;
        assert!(project.node(&getting(port)).ends_with("served GET /direct HTTP/1.0"));
        assert!(
            project
                .ask_proxy(&format!("GET http://localhost:{port}/a?b HTTP/1.1\r\n\r\n"))
                .ends_with("served GET /a?b HTTP/1.1")
        );
        let tunnel =
            project.ask_proxy(&format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\nGET /inside HTTP/1.1\r\n\r\n"));
        assert!(tunnel.starts_with("HTTP/1.1 200") && tunnel.ends_with("served GET /inside HTTP/1.1"), "{tunnel}");

        assert_eq!(project.node(&getting(other.port)), "ECONNREFUSED\n");
        for target in
            [format!("localhost:{}", other.port), format!("127.1:{}", other.port), "example.invalid:443".into()]
        {
            let refused = project.ask_proxy(&format!("CONNECT {target} HTTP/1.1\r\n\r\n"));
            assert!(
                refused.starts_with("HTTP/1.1 403")
                    && refused.contains("`escape`")
                    && refused.contains("is not in `hosts`"),
                "{refused}"
            );
        }
        assert!(project.ask_proxy("nonsense\r\n\r\n").starts_with("HTTP/1.1 400"));
    }
    assert_eq!(other.visits(), 0);
}

#[test]
fn a_star_covers_no_private_address_and_a_tasks_own_server_comes_before_the_hosts() {
    let site = Site::start();
    let request = format!("GET http://localhost:{}/ HTTP/1.1\r\n\r\n", site.port);
    let project = Project::with_sandbox(&format!("{OPEN}\nhosts = ['*']"));
    if !project.promises("shares a private loopback") {
        project.shell("write", json!({ "command": "true" })).fails("SandboxUnavailable");
        return;
    }
    assert!(project.ask_proxy(&request).contains("private, loopback or link-local") && site.visits() == 0);

    let project = Project::with_sandbox(&format!("{OPEN}\nhosts = ['localhost']"));
    assert!(project.ask_proxy(&request).ends_with("served GET / HTTP/1.1"));
    let server = format!(
        "require('http').createServer((_, it) => it.end('own')).listen({}, () => console.log('up'))",
        site.port
    );
    let client = format!(
        "const proxy = require('net').connect(new URL(process.env.HTTP_PROXY).port, '127.0.0.1'); proxy.write({}); proxy.pipe(process.stdout)",
        json!(request)
    );
    assert!(project.between_commands(&server, &client).contains("own") && site.visits() == 1);
}

#[test]
fn a_coder_adds_packages_from_a_listed_registry_and_the_check_gets_them_too() {
    let project = repository("setup = 'cargo fetch && npm install --no-package-lock'");
    let served = project.users_home().join("registry");
    let site = Site::of_folder(served.clone());
    let url = format!("http://localhost:{}", site.port);
    let listed = format!("[sandbox]\nhosts = ['localhost:{}']\nread = ['~']", site.port);
    project.write("rhizo.toml", project.read("rhizo.toml").replace("[sandbox]", &listed));
    if !project.promises("shares a private loopback") {
        project.run(&["--to", "reviewer", &running("true")]).fails("SandboxUnavailable");
        return;
    }
    let pack = |folder: &str, archive: &str| {
        Ran::from(project.program("tar", &["-czf", archive, folder]).current_dir(&served).output().unwrap()).exits(0);
        hex::encode(Sha256::digest(fs::read(served.join(archive)).unwrap()))
    };
    let manifest = |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    for name in ["known", "added"] {
        project.write(&format!("../user/registry/{name}-1.0.0/Cargo.toml"), manifest(name));
        project.write(&format!("../user/registry/{name}-1.0.0/src/lib.rs"), "pub const ONE: u8 = 1;");
        let entry = json!({ "name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": pack(&format!("{name}-1.0.0"), name) });
        project.write(&format!("../user/registry/{}/{}/{name}", &name[..2], &name[2..4]), entry.to_string());
    }
    project.write("../user/registry/config.json", json!({ "dl": format!("{url}/{{crate}}") }).to_string());
    project.write("../user/registry/package/package.json", r#"{"name": "added", "version": "1.0.0"}"#);
    project.write("../user/registry/package/index.js", "");
    pack("package", "added.tgz");
    project.write("../user/.cargo/config.toml", format!("[registries.own]\nindex = 'sparse+{url}/'"));
    project.write("Cargo.toml", manifest("a") + "[dependencies]\nknown = { version = '1', registry = 'own' }\n");
    project.write("src/main.rs", "fn main() {}");
    project.write("package.json", "{}");
    project.write(".gitignore", "node_modules\ntarget\n");
    project.commit_all("Depend");

    let rustup =
        std::env::var_os("RUSTUP_HOME").map_or_else(|| std::env::home_dir().unwrap().join(".rustup"), PathBuf::from);
    let rhizo = |args: &[&str]| Ran::from(project.command(args).env("RUSTUP_HOME", &rustup).output().unwrap());
    let adding = format!(
        "cargo build -q --offline; cargo add -q added --registry own; npm install --silent {url}/added.tgz
         echo 'fn main() {{ print!(\"{{}}\", known::ONE + added::ONE) }}' > src/main.rs; cargo run -q"
    );
    assert_eq!(rhizo(&["run", "--json", "--trust", "--id", "k", &running(&adding)]).result(), "2");
    rhizo(&["merge", "--trust", "k", "--check", "cargo run -q --offline && node -e \"require('added')\""]).exits(0);
    let users = project.program("find", &["../user/.cargo", "-name", "*.crate"]).output().unwrap().stdout;
    assert!(
        String::from_utf8(users).unwrap().trim().ends_with("known-1.0.0.crate"),
        "the user's store has only the first"
    );
}

#[test]
fn a_host_that_is_none_is_an_error_with_its_line() {
    let project = Project::with_sandbox("hosts = ['https://example.com/']");
    project.rhizo(&["exec", "--trust", "-e", "1"]).exits(2).says("rhizo.toml:3").says("no scheme or path");
}

#[test]
#[ignore = "needs Python and tsx"]
fn outside_programs_that_talk_to_themselves_over_unix_sockets_run() {
    let project = Project::with_sandbox(OPEN);
    project.write("a.ts", "const answer: number = 42; console.log(answer)");
    project.write("pool.py", "import multiprocessing as m\nif __name__ == '__main__': print(m.get_context('forkserver').Pool(2).map(abs, [-1, -2]))");
    let mut command = project.command(&[
        "exec",
        "--json",
        "--trust",
        "--allow",
        "shell=write",
        "-e",
        "shell.run({command: 'tsx a.ts && python3 pool.py'})",
    ]);
    let result = Ran::from(command.output().unwrap()).result();
    assert_eq!(result["stdout"], "42\n[1, 2]\n", "{result}");
}
