//! The stand-in for a model that has no stub. For a few turns it calls what it is offered, as the seed chooses.

use rhizo_actors::ports::{Message, ModelRequest, ModelResponse, ToolCall, ToolSpec};
use serde_json::{Map, Value, json};

use crate::{
    dice::{Luck, Site},
    ids::ids_in,
    world::{World, lock},
};

const MAX_TURNS: usize = 4;

/// For each task of the operator's. Agents that may all address each other would otherwise fill their limits.
const MAX_DELEGATED: usize = 6;

/// How deep an example goes into a schema that refers to itself.
const MAX_DEPTH: u32 = 8;

struct Improviser<'a> {
    world: &'a World,
    agent: &'a str,
    request: &'a ModelRequest,
    luck: Luck,
}

pub(super) fn respond(world: &World, node: usize, agent: &str, request: &ModelRequest, turn: usize) -> ModelResponse {
    let mut improviser = Improviser { world, agent, request, luck: world.dice.luck(Site::Node(node)) };
    let is_done = request.answer_only || turn >= MAX_TURNS || (turn > 0 && improviser.luck.below(4) == 0);
    let wanted = if is_done { 0 } else { 1 + improviser.luck.below(2) };
    let calls: Vec<ToolCall> = (0..wanted).filter_map(|_| improviser.call()).collect();
    match &request.schema {
        _ if !calls.is_empty() => ModelResponse::calls(calls),
        Some(schema) => ModelResponse::text(improviser.example(schema, schema, "", 0).to_string()),
        None => ModelResponse::text("A stand-in's answer."),
    }
}

impl Improviser<'_> {
    /// Half of the calls delegate, where that is possible.
    fn call(&mut self) -> Option<ToolCall> {
        let tools = &self.request.tools;
        if let Some(delegate) = tools.iter().find(|tool| tool.name == "mesh_delegate")
            && self.luck.below(2) == 0
            && let Some(call) = self.call_of(delegate)
        {
            return Some(call);
        }
        let first = self.luck.below(tools.len() as u64) as usize;
        tools.iter().cycle().skip(first).take(tools.len()).find_map(|tool| self.call_of(tool))
    }

    /// A call of this tool, unless it needs something that the conversation does not have yet.
    fn call_of(&mut self, tool: &ToolSpec) -> Option<ToolCall> {
        let input = match tool.name.as_str() {
            "mesh_delegate" | "mesh_start" => self.delegation()?,
            "mesh_wait" | "mesh_read" | "mesh_cancel" | "mesh_diff" => json!({ "task": self.known_task()? }),
            "mesh_merge" | "mesh_discard" => json!({ "tasks": [self.known_task()?] }),
            "mesh_send" => json!({ "to": "operator", "text": "A stand-in's note." }),
            "mesh_spawn" | "shell_poll" | "shell_wait" | "shell_stdin" | "shell_kill" => return None,
            "shell_run" => json!({ "command": "true" }),
            "execute" => json!({ "code": "return 1" }),
            _ => self.example(&tool.schema, &tool.schema, "", 0),
        };
        Some(ToolCall::new(&tool.name, input))
    }

    fn delegation(&mut self) -> Option<Value> {
        let sim = &self.world.sim;
        let mut used = lock(&self.world.used);
        if used.delegated >= MAX_DELEGATED * sim.tasks.len() {
            return None;
        }
        let listed = sim.outline.agents.get(self.agent)?.delegates_to.clone();
        let mut names = listed.unwrap_or_else(|| sim.outline.agents.keys().cloned().collect());
        names.retain(|name| name != self.agent);
        let to = self.luck.pick(&names)?;
        used.delegated += 1;
        let input = match sim.outline.agents.get(to).and_then(|agent| agent.input.as_ref()) {
            Some(schema) if schema.is_object() => self.example(schema, schema, "", 0),
            _ => format!("A stand-in's task, number {}.", used.delegated).into(),
        };
        Some(json!({ "to": to, "input": if input.is_null() { "A stand-in's task.".into() } else { input } }))
    }

    /// A task that an earlier result has named.
    fn known_task(&mut self) -> Option<String> {
        let mut tasks = Vec::new();
        for message in &self.request.messages {
            if let Message::Tool { text, .. } = message {
                tasks.extend(ids_in(text));
            }
        }
        self.luck.pick(&tasks).map(|task| (*task).to_owned())
    }

    /// A small value that fits the usual keywords of a schema. `name` is the field that it is for.
    fn example(&mut self, schema: &Value, root: &Value, name: &str, depth: u32) -> Value {
        let choices = |keyword| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
        let referred = schema["$ref"].as_str().and_then(|pointer| root.pointer(pointer.strip_prefix('#')?));
        let branch = ["anyOf", "oneOf", "allOf"].into_iter().find_map(|keyword| choices(keyword).first());
        if depth > MAX_DEPTH {
            return Value::Null;
        }
        if let Some(value) = schema.get("const").or_else(|| self.luck.pick(choices("enum"))) {
            return value.clone();
        }
        if let Some(inner) = referred.or(branch) {
            return self.example(inner, root, name, depth + 1);
        }
        match choices("type").first().unwrap_or(&schema["type"]).as_str() {
            Some("null") => Value::Null,
            Some("boolean") => (self.luck.below(2) == 0).into(),
            Some("integer" | "number") => {
                let least = schema["minimum"].as_f64().unwrap_or(0.0).max(1.0);
                let drawn = least.ceil() + self.luck.below(3) as f64;
                (drawn.min(schema["maximum"].as_f64().unwrap_or(drawn)) as i64).into()
            }
            Some("string") if name == "path" => "stand-in.txt".into(),
            Some("string") => "stand-in".into(),
            Some("array") => {
                let length = schema["minItems"].as_u64().unwrap_or(1).min(100) as usize;
                let item = |place| choices("prefixItems").get(place).unwrap_or(&schema["items"]);
                (0..length).map(|place| self.example(item(place), root, name, depth + 1)).collect()
            }
            _ => {
                let mut fields = Map::new();
                for field in choices("required").iter().filter_map(Value::as_str) {
                    fields.insert(field.into(), self.example(&schema["properties"][field], root, field, depth + 1));
                }
                fields.into()
            }
        }
    }
}
