//! A server's own questions, which go to the operator's inbox: one for each field of its form.

use rhizo_actors::CallContext;
use rmcp::model::{ElicitResult, ElicitationAction};
use serde_json::{Map, Value};

/// The inbox takes no empty answer, so this stands for one.
const SKIP: &str = "-";
const MAX_FIELDS: usize = 32;
const MAX_TRIES: usize = 5;

/// Puts a request to the person. It is declined if they deny any question, or if nobody is there.
pub(super) async fn ask(call: &CallContext, server: &str, request: &Value) -> ElicitResult {
    match fill(call, server, request).await {
        Some(content) => ElicitResult::new(ElicitationAction::Accept).with_content(content.into()),
        None => ElicitResult::new(ElicitationAction::Decline),
    }
}

async fn fill(call: &CallContext, server: &str, request: &Value) -> Option<Map<String, Value>> {
    let heading = format!("The MCP server `{server}` says: {}", request["message"].as_str()?);
    let schema = &request["requestedSchema"];
    let fields = schema["properties"].as_object().filter(|fields| fields.len() <= MAX_FIELDS)?;
    if fields.is_empty() {
        let is_yes = |answer: String| read("boolean", &answer) == Some(true.into());
        return if is_yes(call.ask(&format!("{heading}\nAnswer yes or no.")).await.ok()?) {
            Some(Map::new())
        } else {
            None
        };
    }
    let mut content = Map::new();
    for (name, schema_of_field) in fields {
        let is_required = schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
        let field = Field { name, schema: schema_of_field, is_required };
        if let Some(value) = field.ask(call, &heading).await?.into_value() {
            content.insert(name.clone(), value);
        }
    }
    Some(content)
}

struct Field<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

enum Answer {
    Given(Value),
    LeftOut,
}

impl Answer {
    fn into_value(self) -> Option<Value> {
        if let Self::Given(value) = self { Some(value) } else { None }
    }
}

impl Field<'_> {
    fn kind(&self) -> &str {
        self.schema["type"].as_str().unwrap_or("string")
    }

    /// The values that the field, or each of its items, may have. Empty means any.
    fn choices(&self) -> Vec<&str> {
        let of_one = self.schema.get("items").unwrap_or(self.schema);
        let listed = ["enum", "oneOf", "anyOf"].into_iter().filter_map(|key| of_one[key].as_array()).flatten();
        listed.filter_map(|choice| choice.as_str().or(choice["const"].as_str())).collect()
    }

    fn question(&self) -> String {
        let label = self.schema["description"].as_str().or(self.schema["title"].as_str()).unwrap_or_default();
        let choices = self.choices().join(", ");
        let form = match self.kind() {
            "array" => format!("any of {choices}, with commas between"),
            _ if !choices.is_empty() => format!("one of {choices}"),
            "boolean" => "yes or no".into(),
            "integer" => "a whole number".into(),
            "number" => "a number".into(),
            _ => "text".into(),
        };
        let skipping = match self.schema.get("default") {
            Some(default) => format!(", or {SKIP} for {default}"),
            None if !self.is_required => format!(", or {SKIP} to leave it out"),
            None => String::new(),
        };
        format!("{}: {label}\nAnswer with {form}{skipping}.", self.name)
    }

    /// `None` means that the person has declined.
    async fn ask(&self, call: &CallContext, heading: &str) -> Option<Answer> {
        let mut complaint = "";
        for _ in 0..MAX_TRIES {
            let typed = call.ask(&format!("{heading}\n{}{complaint}", self.question())).await.ok()?;
            if let Some(answer) = self.read(typed.trim()) {
                return Some(answer);
            }
            complaint = "\nYour last answer did not have that form.";
        }
        None
    }

    fn read(&self, typed: &str) -> Option<Answer> {
        if typed == SKIP && (self.schema.get("default").is_some() || !self.is_required) {
            return Some(self.schema.get("default").cloned().map_or(Answer::LeftOut, Answer::Given));
        }
        let choices = self.choices();
        let is_offered = |text: &str| choices.is_empty() || choices.contains(&text);
        if self.kind() == "array" {
            let items: Vec<&str> = typed.split(',').map(str::trim).collect();
            return if items.iter().all(|item| is_offered(item)) { Some(Answer::Given(items.into())) } else { None };
        }
        if is_offered(typed) { read(self.kind(), typed).map(Answer::Given) } else { None }
    }
}

fn read(kind: &str, typed: &str) -> Option<Value> {
    match (kind, typed.trim().to_lowercase().as_str()) {
        ("boolean", "y" | "yes" | "true") => Some(true.into()),
        ("boolean", "n" | "no" | "false") => Some(false.into()),
        ("boolean", _) => None,
        ("integer", number) => number.parse::<i64>().ok().map(Value::from),
        ("number", number) => number.parse::<serde_json::Number>().ok().map(Value::from),
        _ => Some(typed.into()),
    }
}
