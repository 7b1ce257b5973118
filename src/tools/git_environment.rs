//! Settings that reach git through its environment.

use std::{env, ffi::OsString};

/// The settings that the user has given git through `GIT_CONFIG_COUNT`.
pub(crate) fn config_in_environment() -> Vec<(OsString, OsString)> {
    let count: usize = env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0);
    let setting =
        |place| env::var_os(format!("GIT_CONFIG_KEY_{place}")).zip(env::var_os(format!("GIT_CONFIG_VALUE_{place}")));
    (0..count).map_while(setting).collect()
}

/// The variables that give git these settings. Of two with one key, the later holds.
pub(crate) fn as_environment(config: &[(OsString, OsString)]) -> Vec<(OsString, OsString)> {
    let mut variables = vec![("GIT_CONFIG_COUNT".into(), config.len().to_string().into())];
    for (place, (key, value)) in config.iter().enumerate() {
        variables.push((format!("GIT_CONFIG_KEY_{place}").into(), key.clone()));
        variables.push((format!("GIT_CONFIG_VALUE_{place}").into(), value.clone()));
    }
    variables
}
