//! The bank's API as tools. The bank acts once for each `Idempotency-Key`, so each tool is safe to start again.

use std::time::Duration;

use reqwest::Client;
use rhizo::{BoxError, CallContext, Error, ErrorCode, Module, Tool};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Payment {
    pub(crate) order: String,
    pub(crate) cents: u32,
    pub(crate) memo: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Order {
    order: String,
}

#[derive(Clone)]
struct Bank {
    url: Option<String>,
    client: Client,
}

pub(crate) fn module(url: Option<String>) -> Result<Module, BoxError> {
    // Rhizo's own reqwest leaves this choice to the program.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let bank = Bank { url, client: Client::builder().timeout(Duration::from_secs(30)).build()? };
    Ok(Module::new("bank")
        .tool(bank.tool::<Payment>("hold", "Set a refund aside.").confirm())
        .tool(bank.tool::<Payment>("refund", "Pay out what was set aside."))
        .tool(bank.tool::<Order>("void", "Take back whatever was set aside or paid for an order.")))
}

impl Bank {
    fn tool<I>(&self, name: &'static str, description: &str) -> Tool
    where
        I: Serialize + DeserializeOwned + JsonSchema + Send + 'static,
    {
        let bank = self.clone();
        let post = move |call: CallContext, input: I| bank.clone().post(name, call.idempotency_key(), json!(input));
        Tool::fallible(name, description, post).replay_safe()
    }

    async fn post(self, path: &str, key: String, body: serde_json::Value) -> Result<String, BoxError> {
        let Some(url) = self.url else {
            println!("bank: {path} {body}, under the key {key}");
            return Ok(key);
        };
        let response =
            self.client.post(format!("{url}/{path}")).header("idempotency-key", key).json(&body).send().await?;
        // A step retries `OperationFailed`, which `?` gives. A refusal will not pass, so it gets another code.
        if response.status().is_client_error() {
            return Err(Error::new(ErrorCode::Denied, response.text().await?).into());
        }
        Ok(response.error_for_status()?.text().await?)
    }
}
