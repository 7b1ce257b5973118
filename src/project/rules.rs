//! The saved rules by which commands run outside the sandbox, unasked.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode, text::clip};

use super::{Project, Rule};
use crate::{
    mesh::BuiltIns,
    settings::{Overrides, Settings},
    text::quoted,
    tools::shell::{
        Shell,
        rules::{Rules, check_prefix},
    },
};

/// Whether a saved rule covers a command.
#[derive(Clone, Debug)]
pub enum RuleMatch {
    /// This rule does.
    Covered(Rule),
    /// None does. The text says which rule would, or why none can.
    NotCovered(String),
}

fn invalid(problem: String) -> Error {
    Error::new(ErrorCode::InvalidInput, problem)
}

/// Saved rules.
impl Project {
    /// The project's saved rules.
    pub fn rules(&self) -> Result<Vec<Rule>, Error> {
        Rules::in_folder(&self.state).list()
    }

    /// Saves a rule for the commands that start with these words, unless it would let anything run.
    pub fn add_rule(&self, prefix: &[String]) -> Result<Rule, Error> {
        check_prefix(prefix).map_err(invalid)?;
        self.usual_shell()?.trusted_program(&prefix[0]).map_err(invalid)?;
        Rules::in_folder(&self.state).add(prefix)
    }

    /// Removes the one rule whose id starts with this.
    pub fn remove_rule(&self, id: &str) -> Result<Rule, Error> {
        let mut found = self.rules()?;
        found.retain(|rule| !id.is_empty() && rule.id.starts_with(id));
        let [rule] = &found[..] else {
            let advice = "`rhizo rules list` shows them";
            return Err(invalid(format!("`{}` is the id of {} rules; {advice}", clip(id, 80), found.len())));
        };
        Rules::in_folder(&self.state).remove(&rule.id)?;
        Ok(rule.clone())
    }

    /// Looks for a rule that covers a command's words, when run in the project's folder. `None` stands for shell text.
    pub fn match_rule(&self, words: Option<&[String]>) -> Result<RuleMatch, Error> {
        let finding = self.usual_shell()?.examine(words, &self.root)?;
        Ok(match (finding.rule, finding.offer) {
            (Some(rule), _) => RuleMatch::Covered(rule),
            (None, Ok(offer)) => RuleMatch::NotCovered(format!("`rhizo rules add {}` would", quoted(&offer.prefix))),
            (None, Err(reason)) => RuleMatch::NotCovered(reason),
        })
    }

    fn usual_shell(&self) -> Result<Arc<Shell>, Error> {
        self.shell(&self.settings(false, Overrides::default())?)
    }

    /// The project's shell, without a mesh.
    pub(super) fn shell(&self, settings: &Settings) -> Result<Arc<Shell>, Error> {
        let built_ins = BuiltIns::new(&settings.built_ins(&self.root, self.fleet_file(false))?, Some(&self.state))?;
        built_ins.shell.ok_or_else(|| Error::new(ErrorCode::InvalidConfig, "the project has no workspace"))
    }
}
