//! Choosing a program's mode and model, by whichever of the protocol's two ways it offers.

use rhizo_schemas::{Error, ErrorCode, text::suggest};
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub(super) enum Choice {
    Mode,
    Model,
}

impl Choice {
    fn word(self) -> &'static str {
        match self {
            Self::Mode => "mode",
            Self::Model => "model",
        }
    }

    /// The method and the parameters that choose `wanted`, given the answer that has opened the session.
    pub(super) fn request(self, wanted: &str, opened: &Value) -> Result<(&'static str, Value), Error> {
        let word = self.word();
        let option = items(&opened["configOptions"]).find(|option| option["category"] == word || option["id"] == word);
        let mut offered = option.map(values_of).unwrap_or_default();
        if let Some(option) = option
            && offered.contains(&wanted)
        {
            return Ok(("session/set_config_option", json!({ "configId": option["id"], "value": wanted })));
        }
        let (method, listed, id) = match self {
            Self::Mode => ("session/set_mode", &opened["modes"]["availableModes"], "id"),
            Self::Model => ("session/set_model", &opened["models"]["availableModels"], "modelId"),
        };
        offered.extend(items(listed).filter_map(|choice| choice[id].as_str()));
        if offered.contains(&wanted) {
            return Ok((method, json!({ format!("{word}Id"): wanted })));
        }
        offered.sort_unstable();
        offered.dedup();
        Err(Error::new(ErrorCode::InvalidConfig, format!("it has no {word} `{wanted}`; {}", suggest(wanted, offered))))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An option's values, which may be in groups.
fn values_of(option: &Value) -> Vec<&str> {
    items(&option["options"])
        .flat_map(|choice| choice["value"].as_str().map_or_else(|| values_of(choice), |value| vec![value]))
        .collect()
}
