//! Skills, as people write them.

use serde_json::json;

use crate::{
    extensions::{EXAMPLES, with_model},
    support::model_server::{ModelServer, answer},
};

#[test]
fn only_names_and_descriptions_enter_the_prompt_and_a_broken_skill_harms_no_other() {
    let server = ModelServer::with(|_| answer("ok"));
    let project = with_model(&server);
    let skills = [
        ("bom", "\u{feff}---\r\nname: bom\r\ndescription: Two words\r\n---\r\nThe body\r\n", "Two words"),
        ("folded", "---\ndescription: >\n  Two\n  words\nmetadata:\n  name: other\n---\nThe body", "Two words"),
        (
            "colon",
            "---\nname: colon\ndescription: Use when: asked\n  to #12\n---\n\nThe body\n",
            "Use when: asked to #12",
        ),
        (
            "quoted",
            "---\nname: 'quoted'\ndescription: \"It's: \\\"so\\\"\"\nallowed-tools: [a, b]\n---\nThe body",
            "It's: \"so\"",
        ),
    ];
    skills.iter().for_each(|(name, text, _)| project.write(&format!(".agents/skills/{name}/SKILL.md"), text));
    project.write(".agents/skills/broken/SKILL.md", "---\nname: broken\ndescription: \"open\n---\n");
    project.write(".agents/skills/bom/references/more.md", "More");
    project.write("../user/.agents/skills/mine/SKILL.md", "---\ndescription: Of the user\n---\nMine");
    project.write("../away/SKILL.md", "---\ndescription: Private\n---\n");
    std::os::unix::fs::symlink("../../../away", project.root().join(".agents/skills/link")).unwrap();
    let prompt = |args: &[&str]| {
        let ran = project.run(&[args, &["go"]].concat()).exits(0);
        (server.requests().pop().unwrap()["messages"][0]["content"].as_str().unwrap().to_owned(), ran)
    };
    project.extend(&format!("{EXAMPLES}/plan-review"), &[]);
    let (told, ran) = prompt(&[]);
    ran.says("broken/SKILL.md is left out: line").says("link/SKILL.md is left out: it leads out");
    assert!(
        told.contains("- mine: Of the user")
            && ["The body", "Private", "planning"].iter().all(|text| !told.contains(text))
    );
    for (name, _, description) in skills {
        assert!(told.contains(&format!("- {name}: {description}\n")) || told.ends_with(description), "{told}");
        assert_eq!(project.exec(&format!("skills.load({{name: '{name}'}})")).result()["text"], "The body");
    }
    assert_eq!(
        project.exec("skills.load({name: 'bom', file: 'references/more.md'})").result(),
        json!({ "text": "More", "folder": project.root().join(".agents/skills/bom"), "files": ["references/more.md"] })
    );
    project.exec("skills.load({name: 'bom', file: '../../../rhizo.toml'})").fails("OperationFailed");
    assert!(project.exec("skills.load({name: 'colom'})").fails("InvalidInput").contains("colon"));
    project.rhizo(&["exec", "--json", "--no-project-config", "-e", "skills.load({name: 'bom'})"]).fails("InvalidInput");

    project.extend(&format!("{EXAMPLES}/plan-review"), &["--skills"]);
    assert!(prompt(&[]).0.contains("- planning: ") && !prompt(&["--allow", "skills=none"]).0.contains("Skills"));
}
