//! Two agents and one typed tool. Run it twice: the second run gets the stored result.

use std::time::Duration;

use rhizo::{Access, Agent, Context, Error, Fleet, Mesh, Tool};

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Item {
    name: String,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let lookup =
        Tool::new("prices.lookup", "An item's price in cents.", async |_, item: Item| match item.name.as_str() {
            "tea" => Ok(350),
            "scone" => Ok(275),
            other => Err(Error::failed(format!("we sell no {other}"))),
        });
    let pricer = Agent::handler("pricer", async |cx: Context, name: String| {
        cx.call::<u32>("prices.lookup", Item { name }).await
    });
    let till = Agent::handler("till", async |cx: Context, order: Vec<String>| {
        let mut total = 0;
        for name in order {
            total += cx.delegate("pricer", name).result::<u32>().await?;
        }
        Ok(total)
    });
    let fleet =
        Fleet::new().tool(lookup.read_only()).agent(pricer.grant("prices", Access::Read)).agent(till.replay_safe());

    let mesh = Mesh::builder(fleet).state_dir("target/embed-example").start().await?;
    let order = mesh.delegate("till", ["tea", "scone"]).key("order-17").timeout(Duration::from_secs(10));
    let total: u32 = order.result().await?;
    println!("{total} cents");
    mesh.shutdown().await
}
