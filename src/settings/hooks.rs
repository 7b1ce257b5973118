//! Turns `[[hooks]]` into a fleet's hooks. Those of the user and of the project add up.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use rhizo_actors::{Fleet, Hook, HookTarget, Module, assembly, own_modules};
use rhizo_schemas::{
    Digest, Error,
    fleet::{CommandLine, HookEvent, HookTable},
    text::{clip, suggest},
};
use serde_json::{Value, json};

use super::{Layer, Settings, commands, import, read_text};
use crate::{
    disk::real_path,
    hooks::{CommandHook, Unusable, UrlHook},
    text::{one_line, quoted},
    tools::shell::program,
};

const USUAL_TIMEOUT: Duration = Duration::from_secs(60);

/// One table of one file.
pub(super) struct HookEntry<'a> {
    pub(super) table: &'a HookTable,
    layer: &'a Layer,
    place: usize,
}

pub(super) fn entries(layer: &Layer) -> impl Iterator<Item = HookEntry<'_>> {
    layer.file.hooks.iter().enumerate().map(move |(place, table)| HookEntry { table, layer, place })
}

impl HookEntry<'_> {
    fn error(&self, key: &str, message: impl std::fmt::Display) -> Error {
        self.layer.source.error(&["hooks", &self.place.to_string(), key], message)
    }

    /// Where its command runs.
    fn folder(&self, workspace: &Path) -> PathBuf {
        if self.table.on.notifies() { real_path(&self.layer.beside("")) } else { real_path(workspace) }
    }

    /// The files that its command names. Of a call's command only the scripts count, since it is there to check the rest.
    pub(super) fn named_files(&self, workspace: &Path) -> Vec<PathBuf> {
        let Some(command) = &self.table.command else { return Vec::new() };
        let mut files = commands::of_hook(command, &self.folder(workspace));
        files.retain(|(path, is_run)| self.table.on.notifies() || *is_run && path.is_file());
        BTreeSet::from_iter(files.into_iter().map(|(path, _)| path)).into_iter().collect()
    }

    /// Fails if its URL or a header names a variable that is not set.
    fn check_variables(&self) -> Result<(), Error> {
        let headers = self.table.headers.values().map(|value| ("headers", value));
        for (key, typed) in self.table.url.iter().map(|url| ("url", url)).chain(headers) {
            import::expand(typed, None, &mut Vec::new()).map_err(|problem| self.error(key, problem))?;
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Error> {
        let HookTable { on, operations, command, headers, .. } = self.table;
        if on.notifies() && !operations.is_empty() {
            return Err(self.error("operations", "it is only for `before_call` and `after_call`"));
        }
        if !on.notifies() && operations.is_empty() {
            return Err(self.error("operations", "list the calls that it is for, like [\"files.edit\", \"shell.*\"]"));
        }
        if command.is_some() && !headers.is_empty() {
            return Err(self.error("headers", "it is only for a hook with a `url`"));
        }
        Ok(())
    }

    fn build(&self, workspace: &Path, secrets: &mut Vec<String>) -> Result<Hook, Error> {
        self.check()?;
        let HookTable { on, operations, command, url, timeout, .. } = self.table;
        let timeout = timeout.map_or(USUAL_TIMEOUT, |span| span.0);
        let (name, target): (String, Arc<dyn HookTarget>) = match (command, url) {
            (Some(command), None) => {
                let typed = match command {
                    CommandLine::Text(text) => text.trim().to_owned(),
                    CommandLine::Words(words) if words.is_empty() => String::new(),
                    CommandLine::Words(words) => quoted(words),
                };
                if typed.is_empty() {
                    return Err(self.error("command", "it is empty"));
                }
                let files = commands::pinned(self.named_files(workspace));
                let words = match command {
                    CommandLine::Text(text) => [program::shell(), "-c", "--", text].map(String::from).into(),
                    CommandLine::Words(words) => words.clone(),
                };
                let hook = CommandHook { words, folder: self.folder(workspace), files, timeout };
                (format!("`{}`", clip(&one_line(&typed), 60)), Arc::new(hook))
            }
            // Commands such as `rhizo trust` work without the service's environment.
            (None, Some(_)) if let Err(unset) = self.check_variables() => {
                ("with a URL".into(), Arc::new(Unusable(unset.message)))
            }
            (None, Some(url)) => {
                let url = self.url(url, secrets)?;
                let name = format!("at {}", url.origin().ascii_serialization());
                (name, Arc::new(UrlHook::new(url, self.headers(secrets)?, timeout)))
            }
            _ => return Err(self.error("command", "give the hook either a `command` or a `url`")),
        };
        let id = format!("{:.16}", Digest::of(&[json!([on, command, url]).to_string().as_bytes()]));
        Ok(Hook { id, label: format!("the hook {name}"), on: *on, operations: operations.clone(), target })
    }

    fn url(&self, typed: &str, secrets: &mut Vec<String>) -> Result<Url, Error> {
        let text = import::expand(typed, None, secrets).map_err(|problem| self.error("url", problem))?;
        match Url::parse(text.trim()) {
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
            _ => Err(self.error("url", "it must be an http or https URL; write a variable as `${NAME}`")),
        }
    }

    fn headers(&self, secrets: &mut Vec<String>) -> Result<HeaderMap, Error> {
        let mut headers = HeaderMap::new();
        for (name, typed) in &self.table.headers {
            let value = import::expand(typed, None, secrets).map_err(|problem| self.error("headers", problem))?;
            match (HeaderName::try_from(name), HeaderValue::try_from(value.trim())) {
                (Ok(name), Ok(value)) => headers.insert(name, value),
                _ => return Err(self.error("headers", format!("`{name}` has a character that no header may have"))),
            };
        }
        Ok(headers)
    }
}

impl Settings {
    fn hooks(&self) -> impl Iterator<Item = HookEntry<'_>> {
        self.layers().rev().flat_map(entries)
    }

    pub(super) fn files_of_hooks(&self, workspace: &Path, is_wanted: fn(HookEvent) -> bool) -> Vec<PathBuf> {
        self.hooks().filter(|hook| is_wanted(hook.table.on)).flat_map(|hook| hook.named_files(workspace)).collect()
    }

    pub(crate) fn check_hooks_variables(&self) -> Result<(), Error> {
        self.hooks().try_for_each(|hook| hook.check_variables())
    }

    /// Says so if the repository relies on hooks that only Claude Code runs.
    pub(super) fn note_claudes_hooks(&mut self, root: &Path) {
        let settings = read_text(&root.join(".claude/settings.json")).unwrap_or_default();
        let has_hooks =
            settings.parse::<Value>().is_ok_and(|it| it["hooks"].as_object().is_some_and(|all| !all.is_empty()));
        if has_hooks && self.hooks().next().is_none() {
            let note =
                "the hooks of .claude/settings.json do not run under Rhizo; write those that you need as [[hooks]]";
            self.additions.left_out.push(note.into());
        }
    }

    pub(super) fn add_hooks(&self, fleet: Fleet, workspace: &Path) -> Result<Fleet, Error> {
        let mut secrets = Vec::new();
        let hooks = self.hooks().map(|hook| hook.build(workspace, &mut secrets)).collect::<Result<_, _>>()?;
        Ok(secrets.into_iter().fold(assembly::with_hooks(fleet, hooks), Fleet::secret))
    }

    /// Refuses an operation that does not exist, since a misspelt one would let its calls through.
    pub(crate) fn check_hooked_operations(
        &self,
        fleet: &Fleet,
        built_ins: impl FnOnce() -> Result<Vec<Module>, Error>,
    ) -> Result<(), Error> {
        if self.hooks().all(|hook| hook.table.operations.is_empty()) {
            return Ok(());
        }
        let mut known: BTreeSet<String> = assembly::outline(fleet).tools.into_keys().collect();
        known.extend(assembly::operations(&[own_modules().into(), built_ins()?].concat()).into_keys());
        // A server's tools are known only once it runs.
        let servers: Vec<String> =
            self.servers(Path::new("")).keys().map(|id| format!("{}.", crate::mcp::script_name(id.as_str()))).collect();
        for hook in self.hooks() {
            for typed in &hook.table.operations {
                let exists = match typed.strip_suffix('*') {
                    Some(start) => known.iter().any(|name| name.starts_with(start)),
                    None => known.contains(typed),
                };
                if !exists && !servers.iter().any(|server| typed.starts_with(server)) {
                    let advice = suggest(typed, known.iter().map(String::as_str));
                    return Err(hook.error("operations", format!("no operation is named `{typed}`; {advice}")));
                }
            }
        }
        Ok(())
    }
}
