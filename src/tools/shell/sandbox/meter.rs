//! What a command takes of the machine: processes, memory and disk space.

use std::{fs, process::Command, sync::Arc};

use rhizo_schemas::fleet::Bytes;

use super::{Commons, Sandbox};

/// So many threads count as much as a process.
const THREADS_PER_PROCESS: usize = 32;

/// What is left on the disk for the ledger, if there was twice that.
const RESERVE_BYTES: u64 = 1 << 30;

/// Half of the machine's memory, or of its container's.
pub(crate) fn default_memory() -> u64 {
    let of_container = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
        .iter()
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    // SAFETY: the call takes only a number.
    let of_machine = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
    of_container.chain(u64::try_from(of_machine).ok()).min().unwrap_or(16 << 30) / 2
}

pub(in crate::tools::shell) struct Meter {
    memory: u64,
    processes: usize,
    temp_space: u64,
    commons: Arc<Commons>,
    least_free: u64,
}

impl Meter {
    pub(in crate::tools::shell) fn new(settings: &Sandbox, commons: Arc<Commons>) -> Self {
        Self {
            memory: settings.memory.unwrap_or_else(default_memory),
            processes: settings.processes as usize,
            temp_space: settings.temp_space,
            least_free: RESERVE_BYTES.min(commons.free_space() / 2),
            commons,
        }
    }

    /// Says which limit the descendants of this process have passed.
    pub(in crate::tools::shell) fn excess(&self, reaper: u32) -> Option<String> {
        let limit = |key: &str| format!("the limit that `{key}` under [sandbox] sets");
        let measure = if cfg!(target_os = "linux") { Self::memory_by_proc } else { Self::memory_by_ps };
        let Some(memory) = measure(self, reaper) else {
            return Some(format!("it had over {} processes, {}", self.processes, limit("processes")));
        };
        if memory > self.memory {
            return Some(format!("it took over {} MiB of memory, {}", self.memory >> 20, limit("memory")));
        }
        self.excess_on_disk()
    }

    /// The memory of a process's descendants, or `None` if they are too many.
    fn memory_by_proc(&self, reaper: u32) -> Option<u64> {
        let all = descendants(reaper, self.processes)?;
        let held = |pid: &u32| bytes_in(&format!("/proc/{pid}/status"), &["RssAnon:", "RssShmem:", "VmSwap:"]);
        let most = all.iter().filter_map(held).sum();
        if most <= self.memory {
            return Some(most);
        }
        // This counts shared pages once, and is slow.
        let share =
            |pid: &u32| bytes_in(&format!("/proc/{pid}/smaps_rollup"), &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]);
        Some(all.iter().filter_map(|pid| share(pid).or_else(|| held(pid))).sum())
    }

    /// Without /proc, the resident memory of the reaper's process group stands for that.
    fn memory_by_ps(&self, reaper: u32) -> Option<u64> {
        let listed = Command::new("/bin/ps").args(["-A", "-o", "pgid=", "-o", "rss="]).env_clear().output();
        let text = listed.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
        let group = reaper.to_string();
        let rows = text.lines().filter_map(|line| line.trim().split_once(' ')).filter(|(of, _)| *of == group);
        let sizes: Vec<u64> = rows.filter_map(|(_, kibibytes)| kibibytes.trim().parse().ok()).collect();
        if sizes.len() > self.processes { None } else { Some(sizes.iter().sum::<u64>() << 10) }
    }

    pub(in crate::tools::shell) fn excess_on_disk(&self) -> Option<String> {
        if self.commons.holds_over(self.temp_space) {
            let most = Bytes(self.temp_space);
            return Some(format!("$TMPDIR held over {most}, the limit that `temp_space` under [sandbox] sets"));
        }
        (self.commons.free_space() < self.least_free).then(|| "the disk was about to be full".into())
    }

    /// Once the command has ended, makes room for the next.
    pub(in crate::tools::shell) fn clear_excess(&self) -> Option<String> {
        let excess = self.excess_on_disk()?;
        self.commons.empty();
        Some(format!("{excess}, so $TMPDIR was emptied"))
    }
}

/// The sum of some fields of a file in /proc, which are in KiB.
fn bytes_in(file: &str, fields: &[&str]) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let lines = text.lines().filter(|line| fields.iter().any(|field| line.starts_with(field)));
    let sizes = lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok());
    sizes.reduce(|sum, size| sum + size).map(|sum| sum << 10)
}

/// `None` if there are over `most`.
fn descendants(top: u32, most: usize) -> Option<Vec<u32>> {
    let mut all = vec![top];
    let mut threads = 0;
    let mut next = 0;
    while let Some(&pid) = all.get(next) {
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            all.extend(children.split_whitespace().filter_map(|child| child.parse::<u32>().ok()));
            threads += 1;
        }
        if all.len() > most || threads > most * THREADS_PER_PROCESS {
            return None;
        }
        next += 1;
    }
    Some(all)
}
