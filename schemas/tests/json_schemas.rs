//! The published JSON Schemas. `RHIZO_UPDATE=1 cargo test -p rhizo-schemas` writes them afresh.

use std::{env, fs, path::Path};

use rhizo_schemas::{Event, fleet::FleetFile, scenario::ScenarioFile};

#[test]
fn the_schema_files_are_current() {
    for (name, schema) in [
        ("fleet", schemars::schema_for!(FleetFile)),
        ("event", schemars::schema_for!(Event)),
        ("scenario", schemars::schema_for!(ScenarioFile)),
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("{name}.schema.json"));
        let text = format!("{:#}\n", schema.as_value());
        if env::var_os("RHIZO_UPDATE").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == text,
            "{} is stale; run this test with RHIZO_UPDATE=1",
            path.display()
        );
    }
}
