//! The host's half of a script's `URL`: parses and changes addresses by the URL Standard.

use serde_json::{Value, json};
use url::{Url, quirks};

/// A script cannot be stopped while the host parses, so this bounds how long that takes.
const MAX_BYTES: usize = 256 * 1024;

/// Sets one part of an address, or resolves a reference if `part` is `href`.
///
/// `arguments` is `[address or null, value]` in JSON. The answer is JSON too: all the parts, or a string that says why not.
pub(super) fn answer(part: &str, arguments: &str) -> String {
    if arguments.len() > MAX_BYTES {
        return json!("it is longer than 256 KiB").to_string();
    }
    match change(part, arguments) {
        Ok(url) => parts(&url).to_string(),
        Err(problem) => json!(problem.to_string()).to_string(),
    }
}

fn change(part: &str, arguments: &str) -> Result<Url, Box<dyn std::error::Error>> {
    let (address, value): (Option<String>, String) = serde_json::from_str(arguments)?;
    let Some(address) = address else { return Ok(Url::parse(&value)?) };
    let mut url = Url::parse(&address)?;
    // By the standard, a setter ignores a value that it cannot take.
    match part {
        "protocol" => quirks::set_protocol(&mut url, &value).unwrap_or_default(),
        "username" => quirks::set_username(&mut url, &value).unwrap_or_default(),
        "password" => quirks::set_password(&mut url, &value).unwrap_or_default(),
        "host" => quirks::set_host(&mut url, &value).unwrap_or_default(),
        "hostname" => quirks::set_hostname(&mut url, &value).unwrap_or_default(),
        "port" => quirks::set_port(&mut url, &value).unwrap_or_default(),
        "pathname" => quirks::set_pathname(&mut url, &value),
        "search" => quirks::set_search(&mut url, &value),
        "hash" => quirks::set_hash(&mut url, &value),
        _ => url = url.join(&value)?,
    }
    Ok(url)
}

fn parts(url: &Url) -> Value {
    json!({
        "href": quirks::href(url),
        "origin": quirks::origin(url),
        "protocol": quirks::protocol(url),
        "username": quirks::username(url),
        "password": quirks::password(url),
        "host": quirks::host(url),
        "hostname": quirks::hostname(url),
        "port": quirks::port(url),
        "pathname": quirks::pathname(url),
        "search": quirks::search(url),
        "hash": quirks::hash(url),
    })
}
