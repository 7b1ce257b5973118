//! How a program that Rhizo starts finds its way to the network, where that is behind a proxy.

use std::{env, ffi::OsString};

const PROXIES: [&str; 6] = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "all_proxy", "http_proxy", "https_proxy"];

const OTHERS: [&str; 7] = [
    "NO_PROXY",
    "no_proxy",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];

/// This process's proxy settings and certificate paths.
pub(crate) fn network_variables() -> impl Iterator<Item = (String, OsString)> {
    PROXIES.into_iter().chain(OTHERS).filter_map(|name| Some((name.to_owned(), env::var_os(name)?)))
}

/// The credentials in a value that is a URL, which must be masked.
pub(crate) fn credentials_in(value: &str) -> Vec<String> {
    let Some((before_host, _)) = value.rsplit_once('@').filter(|(before, _)| !before.starts_with('/')) else {
        return Vec::new();
    };
    let credentials = before_host.split_once("://").map_or(before_host, |(_, rest)| rest);
    let password = credentials.split_once(':').map(|(_, password)| password);
    [credentials].into_iter().chain(password).map(String::from).collect()
}
