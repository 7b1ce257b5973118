//! Telling a command's reader that the sandbox has kept it from the network, and how to ask.

/// What programs print when they cannot resolve a name or find a route.
const SYMPTOMS: [&str; 11] = [
    "Could not resolve host",
    "Couldn't resolve host",
    "EAI_AGAIN",
    "ENETUNREACH",
    "ENOTFOUND",
    "Name or service not known",
    "Temporary failure in name resolution",
    "UnknownHostException",
    "dial tcp: lookup",
    "etwork is unreachable",
    "nodename nor servname provided",
];

/// With nothing to reach, package managers would otherwise try again for minutes. Pip names the cause only on a retry.
const NO_RETRIES: [(&str, &str); 5] = [
    ("CARGO_NET_RETRY", "0"),
    ("PIP_RETRIES", "1"),
    ("UV_HTTP_RETRIES", "0"),
    ("YARN_HTTP_RETRY", "0"),
    ("npm_config_fetch_retries", "0"),
];

pub(in super::super) struct NetworkAdvice {
    /// The task's proxy, and its latest refusal before the command began.
    #[cfg(target_os = "linux")]
    proxy: Option<(std::sync::Arc<super::proxy::Proxy>, u64)>,
    pub(in super::super) may_escape: bool,
}

impl NetworkAdvice {
    /// Has the command give up at once.
    pub(super) fn without_network(command: &mut tokio::process::Command, may_escape: bool) -> Self {
        command.envs(NO_RETRIES);
        Self {
            #[cfg(target_os = "linux")]
            proxy: None,
            may_escape,
        }
    }

    /// Leads the command to the proxy, if there is one.
    #[cfg(target_os = "linux")]
    pub(super) fn for_command(
        command: &mut tokio::process::Command,
        proxy: Option<std::sync::Arc<super::proxy::Proxy>>,
        may_escape: bool,
    ) -> Self {
        let Some(proxy) = proxy else { return Self::without_network(command, may_escape) };
        command.envs(proxy.variables());
        Self { proxy: Some((proxy.clone(), proxy.last_refusal())), may_escape }
    }

    /// The line to add to the output of a command that has printed this.
    pub(in super::super) fn after(&self, printed: &str) -> Option<String> {
        let printed = words_of(printed);
        let reason = match self.refusals() {
            Some(refusals) if !refusals.is_empty() => refusals.join("; "),
            _ if !SYMPTOMS.iter().any(|symptom| printed.contains(&words_of(symptom))) => return None,
            Some(_) => "only programs that use $HTTPS_PROXY reach the listed hosts".into(),
            None => "it has none".into(),
        };
        let escape = if self.may_escape { "run the command with `escape`, which a person must allow, or " } else { "" };
        Some(format!(
            "Rhizo's sandbox kept this command from the network: {reason}. Trying again will not help. If the task needs \
             it, {escape}ask the user to add the host to `hosts` under [sandbox] in the fleet file."
        ))
    }

    /// `None` if there is no proxy.
    fn refusals(&self) -> Option<Vec<String>> {
        #[cfg(target_os = "linux")]
        return self.proxy.as_ref().map(|(proxy, before)| proxy.refusals_after(*before));
        #[cfg(not(target_os = "linux"))]
        None
    }
}

/// Without the line breaks and frames that some programs put inside a message.
fn words_of(text: &str) -> String {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ")
}
