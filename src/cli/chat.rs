//! `rhizo chat`: a conversation with one agent, each message a task of one keyed session.

use std::collections::VecDeque;

use console::style;

use super::{
    args,
    cost::dollars,
    entries::{self, Detail},
    feed::{Feed, is_said},
    output::{self, Status},
    run::default_entry,
    sitting::{Followed, Happening, Sitting},
    summary,
    terminal::{History, Keyboard},
    work,
};
use crate::{
    Branch, Entry, Error, ErrorCode, MergeOptions, Outcome, Project, TaskId, TaskReport, Usage,
    project::{LoadOptions, Needs},
    service::{NewTask, Request, Work, block_on},
    text::{count, one_line, suggest},
};

/// How many exchanges are shown again when a conversation is taken up.
const RECALLED: usize = 3;

const COMMANDS: [(&str, &str); 6] = [
    ("/diff", "Show the changes that have yet to land"),
    ("/merge", "Land them. `/merge npm test` does so only if that passes"),
    ("/cost", "Show what this conversation has cost"),
    ("/new", "Forget this conversation, and begin afresh"),
    ("/help", "Show this"),
    ("/quit", "Leave, as Ctrl-D does. `rhizo chat` takes it up again"),
];

const KEYS: &str =
    "Enter sends, and during work steers. Escape interrupts.\nAlt-Enter, or \\ and Enter, begins a new line.";

struct Chat<'a> {
    sitting: Sitting<'a>,
    agent: String,
    key: String,
    /// What was typed during work, and could not steer it.
    queued: VecDeque<String>,
}

/// Whether the conversation goes on.
#[derive(PartialEq, Eq)]
enum Then {
    GoOn,
    Leave,
}

pub(super) fn chat(project: &Project, args: args::Chat, json: bool) -> Result<Status, Error> {
    if json || !output::has_terminal() || !output::is_interactive() {
        let message = "`rhizo chat` needs a terminal. From a script, use `rhizo run --session KEY TEXT`";
        return Err(Error::new(ErrorCode::InvalidInput, message));
    }
    let to = args.to.or_else(default_entry);
    let options = LoadOptions { model: args.model, agent: to.clone(), ..args.authority.options(Needs::Agents) };
    let options = args.bounds.over(options);
    block_on(async {
        let mut sitting = Sitting::open(project, &options, args.attendance.presence()).await?;
        let agent = match choose_agent(&sitting, to).await {
            Ok(agent) => agent,
            Err(error) => return sitting.finish().await.and(Err(error)),
        };
        sitting.attendant.editor.history = History::in_file(project.state_dir().join("chat-history"));
        sitting.attendant.listen(Keyboard::take);
        let mut chat = Chat { sitting, agent, key: args.session, queued: VecDeque::new() };
        let talked = chat.talk().await;
        for text in &chat.queued {
            output::warn(&format!("this was not sent: {text}"));
        }
        chat.sitting.leave().await;
        talked.map(|()| Status::Completed)
    })
}

async fn choose_agent(sitting: &Sitting<'_>, to: Option<String>) -> Result<String, Error> {
    let agents = sitting.records.agents()?;
    let names = || agents.iter().map(|agent| agent.name.as_str());
    let problem = match to.or(sitting.hello().await?.entry) {
        Some(name) if name.contains('@') || names().any(|known| known == name) => return Ok(name),
        Some(name) => format!("no agent is named `{name}`; {}", suggest(&name, names())),
        None => {
            format!("the fleet has no entry; name one of these with --to: {}", names().collect::<Vec<_>>().join(", "))
        }
    };
    Err(Error::new(ErrorCode::UnknownAgent, problem))
}

fn remark(text: &str) {
    output::print_styled(&[style(one_line(text)).dim().to_string()]);
}

impl Chat<'_> {
    async fn talk(&mut self) -> Result<(), Error> {
        remark(&format!("Talking to {} in the session `{}`. /help lists the commands.", self.agent, self.key));
        for task in self.recall()? {
            let followed = self.sitting.start(Work::Resume(task)).await?;
            if self.follow(followed).await == Then::Leave {
                return Ok(());
            }
        }
        loop {
            self.sitting.attendant.hint = Some(String::new());
            let text = match self.queued.pop_front() {
                Some(text) => text,
                None => match self.sitting.read_line().await {
                    Some(text) => text,
                    None => return Ok(()),
                },
            };
            output::print_styled(&[vec![String::new()], entries::said_by("", &text), vec![String::new()]].concat());
            let then = match command_in(&text) {
                Some((name, rest)) => self.command(name, rest).await,
                None => self.send(text).await,
            };
            match then {
                Ok(Then::GoOn) => {}
                Ok(Then::Leave) => return Ok(()),
                Err(error) => output::print_error(&error),
            }
        }
    }

    fn tasks(&self) -> Result<Vec<TaskId>, Error> {
        let records = &self.sitting.records;
        records.session(&self.agent, &self.key)?.map_or(Ok(Vec::new()), |session| records.session_tasks(&session))
    }

    /// Shows how the conversation has lately gone, and returns its open tasks.
    fn recall(&self) -> Result<Vec<TaskId>, Error> {
        let records = &self.sitting.records;
        let tasks = self.tasks()?;
        let first = tasks.len().saturating_sub(RECALLED);
        if first > 0 {
            remark(&format!("{} before these.", count(first as u64, "message")));
        }
        let mut open = Vec::new();
        for (index, task) in tasks.into_iter().enumerate() {
            let is_open = records.is_open(task)?;
            if is_open {
                open.push(task);
            }
            if index >= first {
                let all = records.entries(task)?;
                for entry in all.first().into_iter().chain(if is_open { None } else { all.last() }) {
                    output::print_styled(&[vec![String::new()], recalled_lines(entry)].concat());
                }
            }
        }
        output::print("");
        Ok(open)
    }

    async fn send(&mut self, text: String) -> Result<Then, Error> {
        self.sitting.reconnect().await?;
        let mut task = NewTask::new(Some(self.agent.clone()), text);
        task.options.mail.session = Some(self.key.clone());
        let followed = self.sitting.start(task.into()).await?;
        Ok(self.follow(followed).await)
    }

    async fn follow(&mut self, mut followed: Followed) -> Then {
        let task = followed.task;
        followed.progress = followed.progress.with_feed(Feed::new(task, Detail::Brief));
        self.sitting.attendant.hint = Some("Type to steer. Escape interrupts.".into());
        let end = loop {
            let acted = match self.sitting.next(&mut followed).await {
                Happening::Ended(report) => break Some(Ok(report)),
                Happening::Halted(error) => break Some(Err(error)),
                Happening::Left => break None,
                Happening::InputEnded => Ok(Then::Leave),
                Happening::Interrupted => self.interrupt(task).await,
                Happening::Said(text) => self.said_during(task, text).await,
            };
            match acted {
                Ok(Then::GoOn) => {}
                Ok(Then::Leave) => {
                    self.sitting.let_calls_end(&mut followed).await;
                    break None;
                }
                Err(error) => output::print_error(&error),
            }
        };
        self.sitting.attendant.stop_prompting();
        let last_words = followed.progress.finish(&self.sitting.records);
        match end {
            Some(Ok(report)) => self.conclude(&report, last_words.as_deref()).await,
            Some(Err(error)) => {
                output::print_error(&error);
                return Then::Leave;
            }
            None => {
                self.leave_open(task).await;
                return Then::Leave;
            }
        }
        Then::GoOn
    }

    /// What was to follow the interrupted work goes back into the editor.
    async fn interrupt(&mut self, task: TaskId) -> Result<Then, Error> {
        self.sitting.attendant.stop_prompting();
        self.sitting.attendant.editor.paste(&Vec::from(std::mem::take(&mut self.queued)).join("\n"));
        self.sitting.connection.ask::<()>(Request::Cancel(task)).await.map(|()| Then::GoOn)
    }

    async fn said_during(&mut self, task: TaskId, text: String) -> Result<Then, Error> {
        match command_in(&text) {
            Some((name @ ("/merge" | "/new"), _)) => {
                remark(&format!("{name} has to wait for this work. Escape interrupts it."))
            }
            Some((name, rest)) => return self.command(name, rest).await,
            None if self.queued.is_empty() && self.sitting.steer(task, &text).await == Ok(true) => {
                output::print_styled(&entries::said_by("", &text));
            }
            None => {
                remark(&format!("That is sent once this work has ended: {text}"));
                self.queued.push_back(text);
            }
        }
        Ok(Then::GoOn)
    }

    async fn leave_open(&self, task: TaskId) {
        if self.sitting.connection.is_service() {
            return remark("The service goes on with the work. `rhizo chat` takes it up again.");
        }
        match self.sitting.connection.ask::<()>(Request::Pause(task)).await {
            Ok(()) => remark("The work is paused. `rhizo chat` takes it up again."),
            Err(error) => output::print_error(&error),
        }
    }

    async fn conclude(&self, report: &TaskReport, last_words: Option<&str>) {
        self.sitting.denials(report.task).await;
        match &report.error {
            _ if report.outcome == Outcome::Cancelled => remark("Interrupted. Say what to do instead."),
            Some(error) => output::print_error(error),
            None if is_said(&report.result, last_words) => {}
            None => output::print_value(&report.result),
        }
        let mut lines = Vec::from_iter(summary::cost(report.usage));
        let branches = self.sitting.project.branches(report.task).unwrap_or_default();
        lines.extend(branches.iter().map(summary::describe));
        if branches.iter().any(|branch| !branch.is_discarded && branch.doubt.is_none()) {
            lines.push("/diff shows that, and /merge lands it.".into());
        }
        output::print("");
        lines.iter().for_each(|line| remark(line));
    }

    async fn command(&mut self, name: &str, rest: &str) -> Result<Then, Error> {
        match name {
            "/diff" => self.diff()?,
            "/merge" => self.merge(rest).await?,
            "/cost" => self.cost()?,
            "/new" => self.begin_afresh().await?,
            "/help" => output::print(&format!(
                "{}\n\n{KEYS}",
                output::table(COMMANDS.map(|(name, about)| vec![name.into(), about.into()]))
            )),
            "/quit" | "/exit" => return Ok(Then::Leave),
            _ => {
                let message = format!("there is no command {name}; {}", suggest(name, COMMANDS.map(|(name, _)| name)));
                return Err(Error::new(ErrorCode::InvalidInput, message));
            }
        }
        Ok(Then::GoOn)
    }

    /// The branches of this conversation whose work has yet to land.
    fn unlanded(&self) -> Result<Vec<Branch>, Error> {
        let mut branches: Vec<Branch> = Vec::new();
        for task in self.tasks()? {
            for branch in self.sitting.project.branches(task)? {
                if !branch.is_discarded && branches.iter().all(|known| known.name != branch.name) {
                    branches.push(branch);
                }
            }
        }
        Ok(branches)
    }

    /// The names of those that `/merge` lands. Work that was interrupted, or has failed, is named and left out.
    fn finished_branches(&self) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        for Branch { name, doubt, .. } in self.unlanded()? {
            match doubt {
                Some(doubt) => {
                    remark(&format!("{name} is left out: {doubt}. `rhizo diff` and `rhizo merge` take its name."))
                }
                None => names.push(name),
            }
        }
        Ok(names)
    }

    fn diff(&self) -> Result<(), Error> {
        match self.finished_branches()? {
            names if names.is_empty() => remark("No worktree has changes. `git diff` shows those in your own folder."),
            names => drop(work::diff(self.sitting.project, &names, false)?),
        }
        Ok(())
    }

    async fn merge(&mut self, check: &str) -> Result<(), Error> {
        let names = self.finished_branches()?;
        if names.is_empty() {
            remark("There is nothing to merge.");
            return Ok(());
        }
        let check = if check.is_empty() { None } else { Some(check.to_owned()) };
        // A check loads the settings, which may ask for trust.
        self.sitting.attendant.stop_listening();
        let merge = self
            .sitting
            .project
            .merge(&names, &MergeOptions { check, ..MergeOptions::default() }, self.sitting.options)
            .await?;
        work::print_merge(&merge, &names[0], false);
        Ok(())
    }

    fn cost(&self) -> Result<(), Error> {
        let tasks = self.tasks()?;
        let mut usage = Usage::default();
        for task in &tasks {
            usage += self.sitting.records.cost(*task)?.total;
        }
        let messages = count(tasks.len() as u64, "message");
        output::print(&format!(
            "{} for {messages} ({} tokens in, {} out)",
            dollars(usage),
            usage.input_tokens,
            usage.output_tokens
        ));
        Ok(())
    }

    async fn begin_afresh(&mut self) -> Result<(), Error> {
        let unlanded: Vec<String> = self.unlanded()?.into_iter().map(|branch| branch.name).collect();
        if let Some(session) = self.sitting.records.session(&self.agent, &self.key)? {
            self.sitting.reconnect().await?;
            self.sitting.connection.ask::<()>(Request::DeleteSession(session.id)).await?;
        }
        remark("This is a new conversation. `rhizo tasks` still lists the old one's messages.");
        if !unlanded.is_empty() {
            remark(&format!("Its work has yet to land: rhizo merge {}", unlanded.join(" ")));
        }
        Ok(())
    }
}

fn recalled_lines(entry: &Entry) -> Vec<String> {
    match entry {
        Entry::Failure { error } if error.code == ErrorCode::Cancelled => vec![style("Interrupted.").dim().to_string()],
        other => entries::lines(other, Detail::Brief),
    }
}

/// A command's name, and what follows it. A message may begin with a path, which has a second slash or a dot.
pub(super) fn command_in(text: &str) -> Option<(&str, &str)> {
    let text = text.trim();
    let (name, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let is_word = name.strip_prefix('/')?.chars().all(|character| character.is_ascii_alphabetic());
    let is_known = COMMANDS.iter().any(|(known, _)| *known == name);
    if is_known || (is_word && rest.is_empty()) { Some((name, rest.trim())) } else { None }
}
