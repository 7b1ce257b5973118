//! The main job: the example fleet on a real folder, checked against `wc` and `grep`.

use rand::{Rng, SeedableRng};

use crate::support::{Project, Ran};

const FLEET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/survey/rhizo.toml");

fn shell(project: &Project, command: &str) -> u64 {
    let ran = Ran::from(project.program("sh", &["-c", command]).env("LC_ALL", "C").output().unwrap());
    ran.exits(0).stdout.trim().parse().unwrap()
}

/// The two numbers on the report's line for `name`.
fn row(report: &str, name: &str) -> (u64, u64) {
    let line = report
        .lines()
        .find(|line| line.ends_with(&format!("  {name}")))
        .unwrap_or_else(|| panic!("no {name} in {report}"));
    let mut numbers = line.split_whitespace().map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

fn check(project: &Project, files: u64) -> String {
    let report = project.rhizo(&["run", "--fleet", FLEET]).exits(0).stdout;
    let lines = |pattern: &str| shell(project, &format!("find src -type f -name '{pattern}' -exec cat {{}} + | wc -l"));
    assert_eq!(row(&report, "total"), (lines("*"), files));
    assert_eq!((row(&report, "Rust").0, row(&report, "Python").0), (lines("*.rs"), lines("*.py")));
    assert!(
        report.contains(&format!("Lines with TODO: {}\n", shell(project, "grep -ra TODO src | wc -l"))),
        "{report}"
    );
    report
}

#[test]
fn the_numbers_agree_with_wc_and_grep_on_10_000_files() {
    let (project, mut random) = (Project::new(), rand_chacha::ChaCha8Rng::seed_from_u64(1));
    for number in 0..10_000 {
        let line = |_| if random.random_ratio(1, 40) { "// TODO: one, TODO: two\n" } else { "let x = 1;\n" };
        let text: String = (0..number % 30).map(line).collect();
        project.write(&format!("src/{}/file {number}.{}", number % 97, ["rs", "py", "md", "xyz"][number % 4]), text);
    }
    check(&project, 10_000);
    assert_eq!(project.tasks().len(), 501, "a lead, and a reader's task for each batch");
}

#[test]
fn awkward_files_are_counted_like_any_other() {
    let project = Project::new();
    project.write("src/no-newline.rs", "a\nTODO");
    project.write("src/windows.py", "\u{feff}a\r\n# TODO é\r\n");
    project.write("src/latin1.rs", b"caf\xe9 TODO\n\xff\n");
    project.write("src/.hidden", "x\n");
    project.write("src/constructor.constructor", "");
    // The mark straddles the end of the first page.
    project.write("src/huge.py", format!("{}TODO\n{}", "x".repeat(999_998), "€ TODO\nplain\n".repeat(100_000)));
    project.write("ignored/a.rs", "TODO\n");
    project.write(".gitignore", "ignored/\n.gitignore\n");
    project.write("image.png", b"\x89PNG\0\nTODO\n");
    let report = check(&project, 6);
    assert_eq!(row(&report, "src/huge.py"), (shell(&project, "wc -c < src/huge.py"), 200_001));
    assert!(report.contains("Left out: 1 binary, 0 unreadable"), "{report}");
}

#[test]
fn init_writes_a_fleet_that_runs_and_overwrites_nothing() {
    let project = Project::new();
    project.write("notes.md", "TODO: water the plants\n");
    assert!(!project.rhizo(&["init", "--scripts"]).exits(0).stdout.contains("No model was found"));
    assert!(project.rhizo(&["run", "*.md"]).exits(0).stdout.contains("notes.md:1: TODO: water the plants"));
    project.write("rhizo.toml", "# mine");
    project.rhizo(&["init", "--scripts"]).exits(2).says("rhizo.toml exists");
    assert_eq!(project.read("rhizo.toml"), "# mine");
}

#[test]
fn init_says_when_it_has_found_no_model() {
    let project = Project::new();
    let mut init = project.command(&["init"]);
    init.env_clear().env("RHIZO_HOME", project.home()).env("HOME", project.users_home()).env("RHIZO_LOCAL_SERVERS", "");
    Ran::from(init.output().unwrap()).exits(0).prints("No model was found");
}
