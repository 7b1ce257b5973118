//! Which hosts and addresses `http.request`, or a command, may reach. Nothing here touches the network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use url::Url;

/// IPv4 that is not the public internet: this host, private, shared, link-local, documentation, multicast, reserved.
const NOT_PUBLIC_V4: [([u8; 4], u8); 14] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Azure's address for its own host.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

#[derive(Debug)]
enum Hosts {
    /// Any name, and any public address.
    Any,
    Name(String),
    /// The names that end in this, which starts with a dot.
    Under(String),
    Addresses(IpNet),
}

#[derive(Debug, Default)]
pub(crate) struct Policy {
    /// Each entry's hosts, and its port if it names one.
    entries: Vec<(Hosts, Option<u16>)>,
    /// The setting that lists them, as a refusal names it.
    setting: &'static str,
}

impl Policy {
    pub(crate) fn parse(entries: &[String], setting: &'static str) -> Result<Self, String> {
        let forms =
            "write a host like example.com, *.example.com, localhost:8080 or 10.0.0.0/8, with no scheme or path";
        let parse = |entry: &String| parse_entry(entry.trim()).ok_or_else(|| format!("{entry:?}: {forms}"));
        Ok(Self { entries: entries.iter().map(parse).collect::<Result<_, _>>()?, setting })
    }

    fn hosts(&self, port: u16) -> impl Iterator<Item = &Hosts> {
        self.entries.iter().filter(move |(_, only)| only.is_none_or(|only| only == port)).map(|(hosts, _)| hosts)
    }

    fn lists(&self, address: IpAddr, port: u16) -> bool {
        self.hosts(port).any(|hosts| matches!(hosts, Hosts::Addresses(net) if net.contains(&address.to_canonical())))
    }

    /// Checks all that can be told without resolving a name. Returns the port.
    pub(super) fn check_url(&self, url: &Url) -> Result<u16, String> {
        let (Some(host), Some(port), "http" | "https") = (url.host_str(), url.port_or_known_default(), url.scheme())
        else {
            return Err("only http and https can be requested".into());
        };
        let name = host.trim_end_matches('.');
        let address = address_of(host);
        let is_listed = self.hosts(port).any(|hosts| match hosts {
            Hosts::Any => true,
            Hosts::Name(listed) => listed == name,
            Hosts::Under(ending) => address.is_none() && name.ends_with(ending),
            Hosts::Addresses(_) => address.is_some_and(|address| self.lists(address, port)),
        });
        if !is_listed {
            return Err(format!("{host}:{port} is not in {}", self.setting));
        }
        address.map_or(Ok(()), |address| self.check_address(name, address, port)).map(|()| port)
    }

    /// Those of the addresses that a listed host has resolved to which may be connected to. It fails if that is none.
    pub(super) fn allowed_of(&self, host: &str, found: Vec<SocketAddr>) -> Result<Vec<SocketAddr>, String> {
        let check = |address: &SocketAddr| self.check_address(host.trim_end_matches('.'), address.ip(), address.port());
        let allowed: Vec<SocketAddr> = found.iter().copied().filter(|address| check(address).is_ok()).collect();
        match found.first().map(check) {
            Some(Err(reason)) if allowed.is_empty() => Err(reason),
            _ => Ok(allowed),
        }
    }

    fn check_address(&self, host: &str, address: IpAddr, port: u16) -> Result<(), String> {
        let is_localhost = |hosts: &Hosts| matches!(hosts, Hosts::Name(name) if name == "localhost" && name == host);
        if is_public(address)
            || self.lists(address, port)
            || address.is_loopback() && self.hosts(port).any(is_localhost)
        {
            return Ok(());
        }
        Err(format!(
            "{host} is at {address}, which is private, loopback or link-local; {} must list that address",
            self.setting
        ))
    }
}

#[cfg(feature = "shell")]
impl Policy {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

/// What a task's own network has to know of the host's loopback.
#[cfg(all(feature = "shell", target_os = "linux"))]
impl Policy {
    /// The listed ports of the loopback, each with a URL that the policy allows for it.
    pub(super) fn loopback_ports(&self) -> Vec<(SocketAddr, Url)> {
        let listed = |(hosts, port): &(Hosts, Option<u16>)| {
            let host = match hosts {
                Hosts::Name(name) => name.clone(),
                Hosts::Addresses(IpNet::V4(net)) => net.addr().to_string(),
                Hosts::Addresses(IpNet::V6(net)) => format!("[{}]", net.addr()),
                Hosts::Any | Hosts::Under(_) => return None,
            };
            let address = SocketAddr::new(loopback_address(&host)?, (*port)?);
            Some((address, Url::parse(&format!("http://{host}:{}", address.port())).ok()?))
        };
        self.entries.iter().filter_map(listed).collect()
    }

    /// Whether an address of the loopback is listed with all of its ports.
    pub(super) fn lists_whole_loopback(&self) -> bool {
        self.entries.iter().any(|entry| match entry {
            (Hosts::Name(name), None) => name == "localhost",
            (Hosts::Addresses(net), None) => net.addr().is_loopback(),
            _ => false,
        })
    }
}

#[cfg(all(feature = "shell", target_os = "linux"))]
pub(super) fn loopback_address(host: &str) -> Option<IpAddr> {
    if host == "localhost" { Some(Ipv4Addr::LOCALHOST.into()) } else { address_of(host).filter(IpAddr::is_loopback) }
}

fn address_of(host: &str) -> Option<IpAddr> {
    host.trim_start_matches('[').trim_end_matches(']').parse().ok()
}

fn parse_entry(entry: &str) -> Option<(Hosts, Option<u16>)> {
    if let Some(net) = entry.parse::<IpNet>().ok().or_else(|| entry.parse::<IpAddr>().ok().map(IpNet::from)) {
        return Some((Hosts::Addresses(net), None));
    }
    let (host, port) = match entry.rsplit_once(':').filter(|_| !entry.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().ok()?)),
        None => (entry, None),
    };
    if host == "*" {
        return Some((Hosts::Any, port));
    }
    let parent = host.strip_prefix("*.");
    let typed = Some(parent.unwrap_or(host)).filter(|typed| !typed.contains(['*', '/', '\\', '@', '?', '#']))?;
    // Parsed as a request's will be, so that letter case and other scripts compare alike.
    let url = Url::parse(&format!("http://{typed}:1")).ok()?;
    let name = url.host_str()?.trim_end_matches('.');
    match (parent, address_of(name)) {
        (None, Some(address)) => Some((Hosts::Addresses(address.into()), port)),
        (None, None) => Some((Hosts::Name(name.into()), port)),
        (Some(_), None) => Some((Hosts::Under(format!(".{name}")), port)),
        (Some(_), Some(_)) => None,
    }
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => NOT_PUBLIC_V4
            .iter()
            .all(|&(net, bits)| (address.to_bits() ^ u32::from_be_bytes(net)).leading_zeros() < u32::from(bits)),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let carried = |shift: u32| is_public(Ipv4Addr::from_bits((address.to_bits() >> shift) as u32).into());
    match address.segments() {
        // NAT64 and 6to4 each carry an IPv4 address.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => carried(0),
        [0x2002, ..] => carried(80),
        // Teredo and other protocols' own, and documentation.
        [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(entries: &[&str]) -> Policy {
        Policy::parse(&entries.iter().map(|&entry| entry.into()).collect::<Vec<_>>(), "").unwrap()
    }

    fn allows(entries: &[&str], url: &str) -> bool {
        policy(entries).check_url(&Url::parse(url).unwrap()).is_ok()
    }

    #[test]
    fn a_host_must_be_listed_exactly_or_by_its_parent() {
        let listed = ["Example.com", "*.example.org", "example.net:8443", "bücher.example"];
        for url in
            ["https://example.com./a", "http://a.b.example.org", "https://example.net:8443", "http://BÜCHER.example"]
        {
            assert!(allows(&listed, url), "{url}");
        }
        for url in [
            "https://a.example.com",
            "https://example.org",
            "https://badexample.org",
            "https://example.net",
            "https://example.com@other.example",
            "https://example.com.other.example",
            "ftp://example.com",
            "file:///etc/hosts",
        ] {
            assert!(!allows(&listed, url), "{url}");
        }
        assert!(!allows(&[], "https://example.com"));
    }

    #[test]
    fn a_star_covers_no_spelling_of_an_address_that_is_not_public() {
        let hosts = "127.0.0.1 127.1 2130706433 0x7f.0.0.1 0177.0.0.1 0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.169.254 \
                     100.100.100.200 168.63.129.16 224.0.0.1 255.255.255.255 [::1] [::] [::ffff:127.0.0.1] [::10.0.0.1] \
                     [fe80::1] [fd00:ec2::254] [ff02::1] [64:ff9b::a00:1] [2002:7f00:1::] [2001::1]";
        for host in hosts.split_whitespace() {
            assert!(!allows(&["*"], &format!("http://{host}/")), "{host}");
        }
        for host in ["93.184.216.34", "172.32.0.1", "[2606:4700::1]", "[64:ff9b::5db8:d822]"] {
            assert!(allows(&["*"], &format!("http://{host}/")), "{host}");
        }
    }

    #[test]
    fn a_listed_name_reaches_a_private_address_only_if_that_is_listed_too() {
        let reaches = |entries, host, address: &str, port| {
            policy(entries).check_address(host, address.parse().unwrap(), port).is_ok()
        };
        assert!(!reaches(&["wiki.example"], "wiki.example", "10.0.0.5", 80));
        assert!(reaches(&["wiki.example", "10.0.0.0/8"], "wiki.example", "10.0.0.5", 80));
        assert!(!reaches(&["*", "127.0.0.1:8080"], "any.example", "127.0.0.1", 22));
        assert!(reaches(&["localhost:8080"], "localhost", "::1", 8080));
        assert!(!reaches(&["*", "localhost"], "any.example", "127.0.0.1", 80));
        assert!(allows(&["[::1]:8080"], "http://[::1]:8080") && !allows(&["[::1]:8080"], "http://[::1]"));
    }

    #[test]
    fn an_entry_that_is_no_host_is_refused() {
        for entry in ["https://example.com", "example.com/api", "ex*.com", "*.1.2.3.4", "", "a:b", "10.0.0.0/33"] {
            assert!(Policy::parse(&[entry.into()], "").is_err(), "{entry}");
        }
    }
}
