//! No `files.write` replaces a text that another has written since its task last saw the file.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use rhizo_actors::ports::CallSeen;
use rhizo_schemas::TaskId;
use serde_json::Value;

use super::{FILES, Verdict, require};
use crate::history::{Seen, What};

#[derive(Default)]
pub(super) struct Files(BTreeMap<PathBuf, File>);

/// Only calls that had the file to themselves are judged, since the order of others cannot be seen from outside.
#[derive(Default)]
struct File {
    /// Its text, where that is certain.
    holds: Option<String>,
    /// The calls under way, each with its node.
    calls: BTreeMap<String, Option<usize>>,
    /// The call that is alone at it, and whether that must be refused.
    alone: Option<(String, bool)>,
    knowledge: BTreeMap<TaskId, Knowledge>,
}

#[derive(Default)]
struct Knowledge {
    texts: BTreeSet<String>,
    /// Calls by which the task may have come to know some other text.
    unsettled: BTreeSet<String>,
}

impl Files {
    pub(super) fn take(&mut self, seen: &Seen) -> Verdict {
        match &seen.what {
            What::Called(call) => self.of(call).into_iter().for_each(|file| file.begin(call, seen.node)),
            What::CallEnded(call, result) => {
                return self.of(call).map_or(Ok(()), |file| file.end(call, result.as_ref().ok()));
            }
            What::Down => self.0.values_mut().for_each(|file| file.calls.retain(|_, node| *node != seen.node)),
            _ => {}
        }
        Ok(())
    }

    fn of(&mut self, call: &CallSeen) -> Option<&mut File> {
        let is_for_one = ["files.read", "files.write", "files.edit"].contains(&call.operation.as_str());
        let path = Path::new(call.input["path"].as_str().filter(|_| is_for_one)?);
        Some(self.0.entry(path.components().filter(|part| *part != Component::CurDir).collect()).or_default())
    }
}

impl File {
    fn begin(&mut self, call: &CallSeen, node: Option<usize>) {
        let known = self.knowledge.entry(call.task).or_default();
        let is_news = |holds: &String| !known.texts.contains(holds) && call.input["text"] != **holds;
        let is_stale = call.operation == "files.write"
            && known.unsettled.is_empty()
            && !known.texts.is_empty()
            && self.holds.as_ref().is_some_and(is_news);
        self.alone = self.calls.is_empty().then(|| (call.key.clone(), is_stale));
        self.calls.insert(call.key.clone(), node);
        known.unsettled.insert(call.key.clone());
        if call.operation != "files.read" {
            self.holds = None;
        }
    }

    fn end(&mut self, call: &CallSeen, result: Option<&Value>) -> Verdict {
        self.calls.remove(&call.key);
        let alone = self.alone.take_if(|(key, _)| *key == call.key);
        let Some(text) = result.and_then(|result| whole_text(call, result)) else { return Ok(()) };
        let known = self.knowledge.entry(call.task).or_default();
        known.unsettled.remove(&call.key);
        known.texts.insert(text.into());
        let Some((_, was_stale)) = alone else { return Ok(()) };
        self.holds = Some(text.into());
        require(!was_stale, FILES, || {
            format!("`{}` wrote over a change to {} that it had not read", call.agent, call.input["path"])
        })
    }
}

/// What a call that has succeeded shows the file to hold.
fn whole_text<'a>(call: &'a CallSeen, result: &'a Value) -> Option<&'a str> {
    match call.operation.as_str() {
        "files.write" => call.input["text"].as_str(),
        "files.read" => result["text"].as_str().filter(|text| result["size"] == text.len()),
        _ => None,
    }
}
