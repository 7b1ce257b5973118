//! What a command and a glob cost, in an empty folder and in large ones.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use rhizo::{Access, Agent, Context, Fleet};
use serde_json::{Value, json};

use crate::{Outcome, durable, median, millis_since};

/// About what large repositories have.
const FILES_IN_A_FOLDER: u32 = 20;

/// A folder that has changed more lately is read afresh for each command.
const SETTLING: Duration = Duration::from_secs(4);

pub(crate) async fn among_files(folder: &Path) -> Outcome {
    let mut figures = json!({});
    for files in [0, 10_000, 100_000] {
        let workspace = folder.join(format!("workspace-{files}"));
        fill(&workspace, files)?;
        tokio::time::sleep(SETTLING).await;
        let timer = Agent::handler("timer", time_calls).grant("shell", Access::Write);
        let state = folder.join(format!("state-{files}"));
        let mesh = durable(Fleet::new().agent(timer), &state).workspace(workspace).start().await?;
        for (name, operation, input) in [
            ("run", "shell.run", json!({ "argv": ["true"] })),
            ("glob", "files.glob", json!({ "pattern": "0/0/*.txt" })),
        ] {
            figures[format!("{name}_ms_{files}")] = mesh.delegate("timer", (operation, input)).await?;
        }
        mesh.shutdown().await?;
    }
    Ok(figures)
}

/// The median of 21 calls, after a first one.
async fn time_calls(cx: Context, (operation, input): (String, Value)) -> Result<f64, rhizo::Error> {
    let mut times = Vec::new();
    for _ in 0..22 {
        let began = Instant::now();
        let result: Value = cx.call(&operation, &input).await?;
        assert!(result["exit_code"] == 0 || result["paths"].is_array(), "{result}");
        times.push(millis_since(began));
    }
    Ok(median(times.split_off(1)))
}

fn fill(workspace: &Path, files: u32) -> Outcome<()> {
    fs::create_dir_all(workspace)?;
    for leaf in 0..files / FILES_IN_A_FOLDER {
        let folder = workspace.join(format!("{}/{}", leaf / 50, leaf % 50));
        fs::create_dir_all(&folder)?;
        for file in 0..FILES_IN_A_FOLDER {
            fs::write(folder.join(format!("{file}.txt")), "")?;
        }
    }
    Ok(())
}
