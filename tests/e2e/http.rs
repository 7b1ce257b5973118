//! `http.request`, against servers that these tests start on loopback.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
};

use serde_json::{Value, json};

use crate::support::{Project, Ran, embedded::Log};

/// `/to?URL` redirects with 302, `/loop` to itself, `/endless` and `/silent` never end, and all else echoes the request.
fn serve() -> (u16, Log<String>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Log::new());
    let (port, log) = (listener.local_addr().unwrap().port(), requests.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<String> =
                reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let mut body = vec![
                0;
                head.iter()
                    .find_map(|line| line.strip_prefix("content-length: "))
                    .map_or(0, |n| n.parse().unwrap())
            ];
            reader.read_exact(&mut body).unwrap();
            let (path, request) = (
                head[0].split(' ').nth(1).unwrap(),
                format!("{}\n\n{}", head.join("\n"), String::from_utf8_lossy(&body)),
            );
            log.push(request.clone());
            let mut reply =
                |status: &str, rest: &str| write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n{rest}").is_ok();
            match path.strip_prefix("/to?").or((path == "/loop").then_some(path)) {
                Some(target) => _ = reply("302 Found", &format!("location: {target}\r\n\r\n")),
                None if path == "/silent" => _ = stream.read(&mut [0]),
                None if path == "/endless" => {
                    reply("200 OK", "\r\n");
                    while stream.write_all("€".repeat(1000).as_bytes()).is_ok() {}
                }
                None => _ = reply("418 Teapot", &format!("x-twice: a\r\nx-twice: b\r\n\r\n{request}")),
            }
        }
    });
    (port, requests)
}

fn allowing(hosts: &[String], settings: &str) -> Project {
    Project::of_scripts(&format!("[http]\nallow = {}\n{settings}", json!(hosts)), &[])
}

fn request(project: &Project, grant: &str, input: Value) -> Ran {
    project.exec_granted(grant, &format!("http.request({input})"))
}

#[test]
fn it_is_off_until_granted_and_trusted_and_a_read_grant_only_gets() {
    let (port, requests) = serve();
    let (project, url) = (allowing(&[format!("127.0.0.1:{port}")], ""), format!("http://127.0.0.1:{port}/a"));
    project.rhizo(&["exec", "-e", "1"]).exits(2).says("http.allow").says("opens the network");
    let post = json!({ "url": url, "method": "post", "headers": { "X-Mine": "1" }, "body": "héllo" });
    request(&project, "http=none", json!({ "url": url })).fails("Denied");
    assert!(request(&project, "http=read", post.clone()).fails("Denied").contains("http = \"write\""));
    assert!(request(&Project::new(), "http=write", json!({ "url": url })).fails("Denied").contains("not in `allow`"));
    for headers in [json!({ "Host": "other" }), json!({ "a": "b\r\nc: d" })] {
        request(&project, "http=write", json!({ "url": url, "headers": headers })).fails("InvalidInput");
    }
    assert!(requests.all().is_empty());

    let reply = request(&project, "http=write", post).result();
    let text = reply["text"].as_str().unwrap();
    assert!(text.starts_with("POST /a ") && text.contains("x-mine: 1") && text.ends_with("héllo"), "{text}");
    assert_eq!((&reply["status"], &reply["headers"]["x-twice"]), (&json!(418), &json!("a, b")));
}

#[test]
fn loopback_is_refused_by_name_and_by_address_unless_it_is_listed() {
    let (port, requests) = serve();
    let anywhere = allowing(&["*".into()], "");
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        let ran = request(&anywhere, "http=read", json!({ "url": format!("http://{host}:{port}/") }));
        assert_eq!(ran.json()["calls"][0]["verdict"], "deny");
        assert!(ran.fails("Denied").contains("private, loopback or link-local"));
    }
    assert!(requests.all().is_empty());
    let listed = allowing(&[format!("localhost:{port}")], "");
    assert_eq!(
        request(&listed, "http=read", json!({ "url": format!("http://localhost:{port}/") })).result()["status"],
        418
    );
}

#[test]
fn each_redirect_is_checked_and_takes_no_header_to_another_origin() {
    let ((first, _), (second, reached)) = (serve(), serve());
    let via = |host: &str| json!({ "url": format!("http://127.0.0.1:{first}/to?http://{host}:{second}/b"), "headers": { "x-key": "k" } });
    let one = allowing(&["*".into(), format!("127.0.0.1:{first}")], "");
    for host in ["127.0.0.1", "localhost"] {
        let ran = request(&one, "http=read", via(host));
        assert_eq!(ran.json()["calls"][0]["verdict"], "allow");
        assert!(ran.fails("Denied").contains("was redirected"));
    }
    assert!(reached.all().is_empty());
    let looping = request(&one, "http=read", json!({ "url": format!("http://127.0.0.1:{first}/loop") }));
    assert!(looping.fails("OperationFailed").contains("more than 5 times"));

    let reply = request(&allowing(&["127.0.0.1".into()], ""), "http=read", via("127.0.0.1")).result();
    assert!(reply["url"] == format!("http://127.0.0.1:{second}/b") && !reached.all()[0].contains("x-key"), "{reply}");
}

#[test]
fn a_response_is_held_to_its_size_and_its_time() {
    let (port, _) = serve();
    let get = |settings, path: &str| {
        request(
            &allowing(&["127.0.0.1".into()], settings),
            "http=read",
            json!({ "url": format!("http://127.0.0.1:{port}/{path}") }),
        )
    };
    let reply = get("max_size = '10B'", "endless").result();
    assert_eq!((&reply["text"], &reply["truncated"]), (&json!("€€€"), &json!(true)));
    assert!(get("timeout = '200ms'", "silent").fails("OperationFailed").contains("within its 200ms"));
}
