//! Turns the name of a model into the model: a table, a `provider/name`, or a table over one.

use rhizo_actors::ports::Clock;
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{AgentTable, ModelTable, Price},
    text::suggest,
};
use serde_json::json;

use super::{Layer, Settings, import};
use crate::{
    model::{HttpModel, providers::Provider},
    system::SystemClock,
};

/// A model's name, with its settings.
pub(super) struct Named<'a> {
    name: &'a str,
    table: ModelTable,
    /// The highest file that has a table of that name.
    layer: Option<&'a Layer>,
}

impl Settings {
    /// The model of an agent that names none.
    pub(crate) fn default_model(&self) -> Option<&str> {
        self.layers().find_map(|layer| layer.file.model.as_deref())
    }

    /// The fallbacks that go with the default model: from its file, or from a higher one.
    fn default_fallback(&self) -> Option<&Vec<String>> {
        self.layers().find(|layer| layer.file.fallback.is_some() || layer.file.model.is_some())?.file.fallback.as_ref()
    }

    /// An agent's model and then its fallbacks. `--model` replaces them all, so that nothing goes to a provider unasked.
    pub(super) fn models_of<'a>(&'a self, agent: &'a AgentTable) -> Vec<&'a str> {
        // An outside agent's `model` is one of its program's own.
        if agent.acp.is_some() || (agent.model.is_none() && agent.script.is_some()) {
            return Vec::new();
        }
        if let Some(model) = &self.overrides.model {
            return vec![model];
        }
        let Some(first) = agent.model.as_deref().or(self.default_model()) else { return Vec::new() };
        let mut names = vec![first];
        // An agent with a model of its own may be meant to stay with that provider.
        let usual = if agent.model.is_none() { self.default_fallback() } else { None };
        for name in agent.fallback.as_ref().or(usual).into_iter().flatten() {
            if !names.contains(&name.as_str()) {
                names.push(name);
            }
        }
        names
    }

    pub(super) fn model<'a>(&'a self, name: &'a str) -> Result<Named<'a>, String> {
        let table = self.layers().find_map(|layer| Some((layer.file.models.get(name)?, layer)));
        if table.is_none() && name.contains('/') {
            Provider::of(name)?;
        } else if table.is_none() {
            let known = self.layers().flat_map(|layer| layer.file.models.keys()).map(String::as_str);
            let advice = suggest(name, known);
            return Err(format!(
                "there is no table [models.{name}]; {advice}. A model can also be named like anthropic/NAME"
            ));
        }
        let Some((own, layer)) = table else { return Ok(Named { name, table: ModelTable::default(), layer: None }) };
        // What starts from a `provider/name` starts from that model's tables too, such as a gateway in the user's file.
        let mut table = own.clone();
        if let Some(base) = base_of(name, own) {
            for under in self.layers().filter_map(|layer| layer.file.models.get(base)) {
                table = table.over(under.clone());
            }
            table.model = Some(base.into());
        }
        Ok(Named { name, table, layer: Some(layer) })
    }

    /// The models that any agent would use. One that cannot be made is left for [`Settings::fleet`] to report.
    fn models_in_use(&self) -> Vec<(Named<'_>, HttpModel)> {
        let mut names: Vec<&str> = self.agents().flat_map(|(_, table, _)| self.models_of(table)).collect();
        names.sort_unstable();
        names.dedup();
        let named = names.into_iter().filter_map(|name| self.model(name).ok());
        named.filter_map(|named| named.build().ok().map(|model| (named, model))).collect()
    }

    /// Fails if an agent's model needs a key, or another variable, that is not set.
    pub(crate) fn check_keys(&self) -> Result<(), Error> {
        for (named, model) in self.models_in_use() {
            if let Some((key, problem)) = model.missing {
                return Err(named.error(key, &problem));
            }
        }
        Ok(())
    }

    /// Of each price that is only assumed, and of each table that seems meant for a model in use and misses it.
    pub(crate) fn model_warnings(&self) -> Vec<String> {
        let letters = |name: &str| name.to_lowercase().replace(|character: char| !character.is_alphanumeric(), "");
        let in_use = self.models_in_use();
        let mut warnings = Vec::new();
        for (named, model) in &in_use {
            if model.is_charged_by_guess()
                && let Some(price) = model.info.price(SystemClock.now(), 0)
            {
                let advice = named.price_advice(price);
                let tier = if named.table.body.is_empty() { "" } else { ", with its `body`," };
                warnings.push(format!(
                    "the price of `{}`{tier} is not in the catalogue, so Rhizo assumes the one below. {advice}",
                    named.name
                ));
            }
            for layer in self.layers() {
                let is_unused = |name: &&String| in_use.iter().all(|(used, _)| used.name != *name);
                let unused = layer.file.models.keys().filter(is_unused);
                for table in unused.filter(|name| name.contains('/') && letters(name) == letters(named.name)) {
                    let message = format!("no agent uses it; did you mean `{}`?", named.name);
                    warnings.push(layer.source.error(&["models", table], message).message);
                }
            }
        }
        warnings
    }

    /// How to give a price to the first of an agent's models that lacks one.
    pub(super) fn price_advice(&self, agent: &AgentTable) -> Option<String> {
        let mut named = self.models_of(agent).into_iter().filter_map(|name| self.model(name).ok());
        let unpriced = named.find(|named| named.build().is_ok_and(|model| model.info.tariffs.is_empty()))?;
        Some(unpriced.price_advice(Price::new(1.25, 10.0)) + ", or 0 if it is free")
    }
}

/// The `provider/name` that a table starts from. One that has its own endpoint is whole, whatever it is named.
pub(super) fn base_of<'a>(name: &'a str, table: &'a ModelTable) -> Option<&'a str> {
    let is_whole = table.api.is_some() && table.base_url.is_some() && table.name.is_some();
    table.model.as_deref().or(if name.contains('/') && !is_whole { Some(name) } else { None })
}

/// Whether a `provider/name` is paid for with a key from the environment.
pub(super) fn spends_key(name: &str) -> bool {
    Provider::of(name).is_ok_and(|(provider, _)| provider.needs_key)
}

impl Named<'_> {
    fn error(&self, key: &str, message: &str) -> Error {
        match self.layer {
            Some(layer) => layer.source.error(&["models", self.name, key], message),
            None => Error::new(ErrorCode::InvalidConfig, format!("`{}`: {message}", self.name)),
        }
    }

    /// The lines that give it a price, with this one as an example.
    fn price_advice(&self, Price { input, output, .. }: Price) -> String {
        let price = format!(
            "price = {{ input = {input}, output = {output} }}  # put its own dollars for a million tokens here"
        );
        match self.layer {
            Some(layer) => format!("Add to its table, at {}:\n{price}", layer.source.place(&["models", self.name])),
            None => format!("Add to rhizo.toml, or to your config.toml:\n[models.{}]\n{price}", json!(self.name)),
        }
    }

    /// A variable that is not set is no error here: the model's `missing` says so.
    pub(super) fn build(&self) -> Result<HttpModel, Error> {
        let table = &self.table;
        let mut model = self.endpoint()?;
        for (name, value) in &table.headers {
            match import::expand(value, None, &mut model.secrets) {
                Ok(value) => {
                    model = model.header(name, &value).map_err(|error| self.error("headers", &error.message))?
                }
                Err(problem) => model.missing = Some(("headers", problem)),
            }
        }
        model = model.body(table.body.clone().into()).map_err(|error| self.error("body", &error.message))?;
        if let Some(temperature) = table.temperature {
            if !(0.0..=2.0).contains(&temperature) {
                return Err(self.error("temperature", "it must be from 0 to 2"));
            }
            model = model.temperature(temperature);
        }
        if let Some(most) = table.concurrency {
            model = model.concurrency(most.get());
        }
        if let Some(time) = table.idle_timeout {
            model = model.idle_timeout(time.0);
        }
        if let Some(price) = table.price {
            model = model.price(price.into());
        }
        let info = &mut model.info;
        info.name = Some(self.name.into());
        info.context_window = table.context_window.map(Into::into).or(info.context_window);
        info.max_output_tokens = table.max_output_tokens.map(Into::into);
        info.images = table.images.unwrap_or(info.images);
        info.reasoning = table.reasoning;
        info.cache = table.cache;
        info.retry_for = table.retry_for.map(|time| time.0);
        Ok(model)
    }

    fn endpoint(&self) -> Result<HttpModel, Error> {
        let table = &self.table;
        let base =
            base_of(self.name, table).map(Provider::of).transpose().map_err(|problem| self.error("model", &problem))?;
        let provider = base.map(|(provider, _)| provider);
        let lacks = |key: &str| {
            self.error(key, "it is missing. A table has `api`, `base_url` and `name`, or starts from a `model` such as \"anthropic/NAME\"")
        };
        let api = table.api.or(provider.map(|provider| provider.api)).ok_or_else(|| lacks("api"))?;
        let base_url = table.base_url.clone().or(provider.map(Provider::base_url)).ok_or_else(|| lacks("base_url"))?;
        let name = table.name.as_deref().or(base.map(|(_, name)| name)).ok_or_else(|| lacks("name"))?;
        let model =
            HttpModel::at(provider, api, &base_url, name).map_err(|error| self.error("base_url", &error.message))?;
        Ok(match table.api_key_env.as_deref().or(provider.and_then(Provider::key_variable)) {
            Some(variable) => model.api_key_from(variable),
            None => model,
        })
    }
}
