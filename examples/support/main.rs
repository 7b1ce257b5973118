//! An order-support service: tickets that refund exactly once, and a chat for each customer. docs/embedding.md explains it.
//!
//! | variable | is |
//! |---|---|
//! | `MODEL` | such as `anthropic/claude-sonnet-5-5`, with its key in the provider's usual variable |
//! | `BANK_URL` | the bank. Without it, payments are only printed |
//! | `STATE_DIR`, `ADDRESS` | by default `target/support-example` and `127.0.0.1:3000` |
//! | `VERSION` | `2` runs the changed handler, on the same open tickets |

mod bank;
mod tickets;
mod web;

use std::{env, time::Duration};

use rhizo::{Access, Agent, BoxError, Fleet, Mesh, model::HttpModel};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let setting = |name, usual: &str| env::var(name).unwrap_or(usual.into());
    let model = env::var("MODEL").map_err(|_| "set MODEL, such as anthropic/claude-sonnet-5-5")?;

    let tickets = match setting("VERSION", "1").as_str() {
        "2" => Agent::typed(tickets::TICKETS, tickets::second_version),
        _ => Agent::typed(tickets::TICKETS, tickets::first_version),
    };
    let planner =
        HttpModel::named(&model)?.agent("planner").instructions("Say how many cents this complaint should get back.");
    let chat = HttpModel::named(&model)?.agent("chat").instructions("You are a shop's support desk. Be brief.");
    // Both models read customers' words, so neither may send mail.
    let fleet = Fleet::new()
        .module(bank::module(env::var("BANK_URL").ok())?)
        .agent(tickets.grant("bank", Access::Write).replay_safe())
        .agent(Agent::typed(tickets::ACCOUNTS, tickets::add_refund).replay_safe())
        .agent(planner.grant("mesh", Access::None))
        .agent(chat.grant("mesh", Access::None))
        .limits(|limits| limits.timeout = Duration::from_secs(14 * 24 * 60 * 60));

    // With the control socket, approvals wait in the inbox, and `rhizo --state DIR ps` works.
    let mesh = Mesh::builder(fleet).state_dir(setting("STATE_DIR", "target/support-example")).control_socket();
    let mesh = mesh.start().await?;
    let listener = tokio::net::TcpListener::bind(setting("ADDRESS", "127.0.0.1:3000")).await?;
    println!("http://{}", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, web::routes(mesh.clone())) => served?,
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    Ok(mesh.shutdown().await?)
}
