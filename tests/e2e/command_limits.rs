//! How much of the home folder a command sees, and how much of the machine it may take.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use serde_json::{Value, json};

use crate::support::{
    Project, Ran,
    shell::{backend, for_each_user, processes_with},
};

const SECRETS: &str = ".bashrc .bash_history .local/share/fish/fish_history .python_history code/other/.env code/other/notes \
    .config/BraveSoftware/Default/Cookies snap/firefox/common/logins.json Documents/taxes .m2/settings.xml \
    .gradle/gradle.properties .cargo/credentials.toml .local/share/uv/credentials/credentials.toml .config/pip/pip.conf \
    .cache/huggingface/token .yarnrc.yml opt/tool/.env";

const TOOLCHAINS: &str = ".rustup/toolchains/a .cargo/registry/a .nvm/versions/a .pyenv/versions/a .local/share/uv/python/a \
    go/pkg/mod/a .m2/repository/a opt/tool/lib/a opt/tool/ssl/openssl.cnf listed/a";

fn stderr(result: &Value) -> &str {
    result["stderr"].as_str().unwrap()
}

impl Project {
    fn at_home(&self, paths: &str, text: &str) -> String {
        paths.split_whitespace().for_each(|path| self.write(&format!("../user/{path}"), text));
        paths.split_whitespace().map(|path| format!(" ~/{path}")).collect()
    }
}

#[test]
fn the_home_folder_is_hidden_but_for_toolchains_and_what_is_listed() {
    for project in for_each_user("read = ['~/listed']") {
        let home = project.users_home();
        let all = project.at_home(SECRETS, "SECRET\n") + &project.at_home(TOOLCHAINS, "shown\n");
        project.at_home(
            ".cargo/config.toml",
            "[registries.own]\nindex = 'sparse+https://example.com/'\ntoken = 'SECRET'\n",
        );
        project.at_home("opt/tool/bin/greet", "#!/bin/sh\necho hello\n");
        fs::set_permissions(home.join("opt/tool/bin/greet"), fs::Permissions::from_mode(0o755)).unwrap();
        // Both a toolchain and git's settings are often links to elsewhere in the home folder.
        project.at_home("disk/volta/a", "linked\n");
        symlink("disk/volta", home.join(".volta")).unwrap();
        project.at_home("dotfiles/git", "[user]\nname = Someone\n");
        symlink("dotfiles/git", home.join(".gitconfig")).unwrap();

        let command = format!("cat {all} ~/.cargo/config.toml ~/.volta/a; greet; git config user.name");
        let source = format!("shell.run({})", json!({ "command": command }));
        let mut rhizo = project.command(&["exec", "--json", "--trust", "--allow", "shell=read", "-e", &source]);
        rhizo.env("PATH", format!("{}/opt/tool/bin:/usr/bin:/bin:{}", home.display(), std::env::var("PATH").unwrap()));
        let result = Ran::from(rhizo.env_remove("CARGO_HOME").output().unwrap()).result();
        let seen = result["stdout"].as_str().unwrap();
        assert!(!seen.contains("SECRET") && seen.ends_with("linked\nhello\nSomeone\n"), "{result}");
        assert_eq!(seen.matches("shown").count(), TOOLCHAINS.split_whitespace().count(), "{result}");
        // A machine without bubblewrap takes Landlock by itself.
        let is_landlock = project.doctor()["backend"] == "landlock";
        assert!(is_landlock || seen.contains("sparse+https://example.com/"), "{result}");
    }
}

#[test]
fn maven_finds_its_packages_and_no_settings_that_it_cannot_read() {
    for project in for_each_user("") {
        project.at_home(".m2/settings.xml", "SECRET");
        project.at_home(".m2/repository/a", "package");
        // As Java finds its home folder.
        let command = r#"case $MAVEN_OPTS in *-Duser.home=*) cd "${MAVEN_OPTS#*-Duser.home=}";; *) cd;; esac
                         test ! -e .m2/settings.xml && cat .m2/repository/a"#;
        assert_eq!(project.shell("read", json!({ "command": command })).result()["stdout"], "package");
    }
}

#[test]
fn a_project_in_the_home_folder_has_the_rest_of_its_repository_without_secrets() {
    let project = Project::new();
    project.at_home("code/mono/app/a code/mono/shared/b", "shown\n");
    project.at_home("code/mono/shared/.env code/other/c", "SECRET\n");
    project.write("../user/code/mono/app/rhizo.toml", format!("sandbox.backend = '{}'", backend()));
    project.git(&["init", "-q", "../user/code/mono"]);
    let source = "shell.run({command: 'cat a ../shared/b ../shared/.env ../../other/c; git status -s a'})";
    let arguments = ["-C", "../user/code/mono/app", "exec", "--json", "--trust", "--allow", "shell=read", "-e", source];
    assert_eq!(project.rhizo(&arguments).result()["stdout"], "shown\nshown\n?? a\n");
}

#[test]
fn a_command_past_a_limit_is_killed_and_the_next_one_runs() {
    for project in for_each_user("memory = '100MiB'\nprocesses = 40\ntemp_space = '20MiB'") {
        let marker = project.marker();
        for (command, key) in [
            (format!("for i in $(seq 80); do sleep {marker} & done; wait"), "`processes`"),
            ("node -e 'const held = Buffer.alloc(2e8, 1); setTimeout(() => held, 3e5)'".into(), "`memory`"),
            ("head -c 60M /dev/zero > $TMPDIR/big; sleep 300".into(), "`temp_space`"),
            ("head -c 60M /dev/zero > $TMPDIR/big".into(), "`temp_space`"),
        ] {
            let source = format!(
                "[await shell.run({}), await shell.run({{command: 'ls $TMPDIR'}})]",
                json!({ "command": command })
            );
            let results = project.exec_granted("shell=read", &source).result();
            assert!(results[0]["exit_code"] != 0 && stderr(&results[0]).contains(key), "{results}");
            assert!(results[1]["exit_code"] == 0 && results[1]["stdout"] == "", "{results}");
        }
        assert!(processes_with(&marker).is_empty());
        let huge = project.shell("read", json!({ "command": "fallocate -l 2G $TMPDIR/big" })).result();
        assert!(stderr(&huge).contains("not permitted"), "{huge}");
    }
}

#[test]
fn raising_a_commands_limit_needs_trust_and_lowering_one_does_not() {
    let project = Project::new();
    project.write("rhizo.toml", "[sandbox]\nmemory = '99999GiB'\nprocesses = 513\ntemp_space = '17GiB'");
    project
        .rhizo(&["exec", "-e", "1"])
        .exits(2)
        .says("sandbox.memory")
        .says("sandbox.processes")
        .says("sandbox.temp_space");
    project.write("rhizo.toml", "[sandbox]\nmemory = '64MiB'\nprocesses = 10\ntemp_space = '1GiB'");
    project.rhizo(&["exec", "-e", "1"]).exits(0);
}
