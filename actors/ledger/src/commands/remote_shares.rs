//! A task that leaves the node takes a share of what its ancestors may spend. They cannot spend that until it comes back.

use rhizo_schemas::{Budget, Envelope, Kind, Options, Share, Spend, TaskId, Timestamp};

use super::spend::limits_of_tree;
use crate::{
    defects::{Defect, planted},
    job::JobRow,
    rules::spending::{Caps, less},
    tables::{OwnBudget, RemoteShare, Sql, Tx, root_account, task_account},
};

/// A task takes one part in this many, and one more for each share that is out. So some is always left.
const PARTS_FOR_A_TASK: u64 = 4;

/// No reply brings a note's share back.
const PARTS_FOR_A_NOTE: u64 = 100;

/// What the notes that outlive a task keep of its share.
const PARTS_FOR_LEFT_NOTES: u64 = 10;

/// Puts a share into mail for another node. It counts once it is [set aside](set_aside).
pub(super) fn offer(tx: &Tx<'_>, mail: &mut Envelope, options: &Options) -> Sql<RemoteShare> {
    let root = mail.root();
    let open = tx.reservations()?;
    let limits = limits_of_tree(tx, root, &mail.chain)?;
    let mut part = Caps::default();
    let mut all = Caps::default();
    for limit in &limits {
        let balance = limit.balance(tx, root, &open)?;
        let parts = match mail.kind {
            _ if mail.chain.is_empty() => 1,
            Kind::Note => PARTS_FOR_A_NOTE,
            _ => PARTS_FOR_A_TASK + u64::from(tx.lent(&limit.name(root))?.0),
        };
        let used = balance.spent + balance.reserved;
        part = part.least(balance.caps.part(used, parts));
        all = all.least(balance.caps.part(used, 1));
    }
    if let Some(asked) = options.nano_usd {
        part.nano_usd = Some(all.nano_usd.map_or(asked, |left| left.min(asked)));
    }
    let amount = part.amount();
    if let Budget::Share(share) = &mut mail.budget {
        *share = Share { requests: amount.requests, tokens: amount.tokens(), nano_usd: part.nano_usd, ..*share };
    }
    let of_root = limits.iter().any(|limit| limit.account.is_none());
    Ok(RemoteShare {
        accounts: limits.into_iter().filter_map(|limit| Some(limit.account?.0)).collect(),
        of_root,
        amount,
    })
}

fn accounts_of(remote: &RemoteShare, root: TaskId) -> impl Iterator<Item = String> {
    remote.accounts.iter().cloned().chain(remote.of_root.then(|| root_account(root)))
}

pub(super) fn set_aside(tx: &Tx<'_>, mail: &Envelope, remote: &RemoteShare) -> Sql<()> {
    let is_task = mail.kind == Kind::Task;
    for account in accounts_of(remote, mail.root()).filter(|_| !planted(Defect::LendWithoutSettingAside)) {
        let (count, amount) = tx.lent(&account)?;
        tx.store_lent(&account, count + u32::from(is_task), amount + remote.amount)?;
    }
    if is_task { tx.store_remote_share(mail.task, remote) } else { Ok(()) }
}

/// Charges what a task has spent at another node, and takes back all of its share but what is `kept`.
pub(super) fn settle(tx: &Tx<'_>, root: TaskId, task: TaskId, spend: Spend, kept: Spend) -> Sql<()> {
    let Some(remote) = tx.take_remote_share(task)? else { return Ok(()) };
    for account in accounts_of(&remote, root) {
        let (count, amount) = tx.lent(&account)?;
        tx.store_lent(&account, count.saturating_sub(1), less(amount, less(remote.amount, kept)))?;
    }
    for account in remote.accounts.iter().filter(|_| spend != Spend::default()) {
        tx.store_spent(account, Timestamp::default(), tx.spent(account, Timestamp::default())? + spend)?;
    }
    if remote.of_root && spend != Spend::default() { tx.charge_root(root, spend) } else { Ok(()) }
}

/// Gives a task or note its own budget: the share that it came with, within this node's limits, or what its sender set.
pub(super) fn receive(tx: &Tx<'_>, mail: &Envelope, options: &Options) -> Sql<()> {
    let asked = Caps { nano_usd: options.nano_usd, ..Caps::default() };
    let budget = match mail.budget {
        Budget::Share(share) if mail.sender.node != tx.settings.node => {
            OwnBudget { caps: asked.least(share.clamp_to(tx.fleet().limits.share()).into()), is_share: true }
        }
        _ if options.nano_usd.is_some() => OwnBudget { caps: asked, is_share: false },
        _ => return Ok(()),
    };
    tx.store_own_budget(&task_account(mail.task), budget)
}

/// Closes the share of another node's task. Returns what was spent of it, and what work that outlives it may still spend.
pub(super) fn close(tx: &Tx<'_>, job: &JobRow) -> Sql<(Spend, Option<Spend>)> {
    let name = task_account(job.id.task);
    let spent = tx.spent(&name, Timestamp::default())?;
    let mut kept = tx.lent(&name)?.1;
    let Some(OwnBudget { caps, is_share }) = tx.own_budget(&name)? else { return Ok((spent, None)) };
    if tx.has_open_note_under(job.root)? {
        tx.reservations()?
            .iter()
            .filter(|it| it.accounts.iter().any(|it| it.0 == name))
            .for_each(|it| kept += it.spend);
        kept += caps.part(spent + kept, PARTS_FOR_LEFT_NOTES).amount();
        let most = spent + kept;
        let caps = Caps {
            requests: Some(most.requests),
            tokens: Some(most.tokens()),
            nano_usd: caps.nano_usd.map(|_| most.nano_usd),
        };
        tx.store_own_budget(&name, OwnBudget { caps, is_share })?;
    }
    Ok((spent, Some(less(kept, Spend::default())).filter(|kept| *kept != Spend::default())))
}
