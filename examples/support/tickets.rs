//! What happens to a ticket, in two versions. The second can take over the open tickets of the first.

use std::time::Duration;

use rhizo::{AgentRef, BoxError, Context, Retry};
use schemars::{JsonSchema, schema_for};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::bank::Payment;

const THREE_DAYS: Duration = Duration::from_secs(3 * 24 * 60 * 60);

pub(crate) const TICKETS: AgentRef<Ticket, Refunded> = AgentRef::new("tickets");

/// Adds cents to what a customer has been refunded, and gives the total. Each customer is a keyed session.
pub(crate) const ACCOUNTS: AgentRef<u32, u32> = AgentRef::new("accounts");

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Ticket {
    customer: String,
    order: String,
    complaint: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Refunded {
    receipt: String,
    /// Where the returned parcel arrived, if it did.
    parcel: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Plan {
    cents: u32,
}

pub(crate) async fn first_version(cx: Context, ticket: Ticket) -> Result<Refunded, BoxError> {
    let planning = cx.step("plan").delegate("planner", &ticket.complaint);
    let plan: Plan = planning.schema(schema_for!(Plan).into()).result().await?;
    let payment = Payment { order: ticket.order, cents: plan.cents, memo: None };

    cx.compensate("bank.void", json!({ "order": payment.order })).await?;
    cx.step("hold").retry(Retry::attempts(20)).call::<String>("bank.hold", &payment).await?;
    let parcel = cx.receive_within("parcel", THREE_DAYS).await?;
    let receipt = cx.step("refund").retry(Retry::attempts(20)).call("bank.refund", &payment).await?;

    cx.step("tally").delegate(ACCOUNTS, plan.cents).session(ticket.customer).await?;
    Ok(Refunded { receipt, parcel })
}

/// Has a new step before the old ones, and a new field in the input of two.
pub(crate) async fn second_version(cx: Context, ticket: Ticket) -> Result<Refunded, BoxError> {
    let reference = cx.step("reference").run(async || Ok(format!("R-{}", std::process::id()))).await?;

    let planning = cx.step("plan").delegate("planner", &ticket.complaint);
    let plan: Plan = planning.schema(schema_for!(Plan).into()).result().await?;
    let payment = Payment { order: ticket.order, cents: plan.cents, memo: Some(reference) };

    cx.compensate("bank.void", json!({ "order": payment.order })).await?;
    cx.step("hold").retry(Retry::attempts(20)).call::<String>("bank.hold", &payment).await?;
    let parcel = cx.receive_within("parcel", THREE_DAYS).await?;
    let receipt = cx.step("refund").retry(Retry::attempts(20)).call("bank.refund", &payment).await?;

    cx.step("tally").delegate(ACCOUNTS, plan.cents).session(ticket.customer).await?;
    Ok(Refunded { receipt, parcel })
}

pub(crate) async fn add_refund(cx: Context, cents: u32) -> Result<u32, BoxError> {
    let total = cx.session().get::<u32>("refunded").await?.unwrap_or(0) + cents;
    cx.session().set("refunded", total).await?;
    Ok(total)
}
