//! The system calls that both backends refuse.

use std::collections::BTreeMap;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The flag that marks a call of the x32 interface, which has the same architecture but other numbers.
const X32: i64 = 0x4000_0000;

/// The sockets that a command may make, besides connected pairs.
#[derive(Clone, Copy)]
pub(super) struct Sockets {
    pub(super) ip: bool,
    /// Only if its `connect` calls are [supervised](super::sockets).
    pub(super) unix: bool,
}

pub(super) fn filter(allowed: Sockets) -> Result<BpfProgram, BackendError> {
    let mut families = Vec::new();
    if allowed.ip {
        families.extend([libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]);
    }
    if allowed.unix {
        families.push(libc::AF_UNIX);
    }
    // A Unix datagram socket can send to any other, with no `connect`.
    let datagrams = || {
        let kinds = [libc::SOCK_DGRAM, libc::SOCK_RAW].into_iter();
        kinds.map(|kind| {
            SeccompRule::new(vec![
                argument(0, SeccompCmpOp::Eq, libc::AF_UNIX)?,
                argument(1, SeccompCmpOp::MaskedEq(0xf), kind)?,
            ])
        })
    };
    let other_family: Vec<SeccompCondition> =
        families.iter().map(|family| argument(0, SeccompCmpOp::Ne, *family)).collect::<Result<_, _>>()?;
    // A call with no rule is always refused.
    let mut sockets = Vec::new();
    if !other_family.is_empty() {
        sockets = datagrams().chain([SeccompRule::new(other_family)]).collect::<Result<_, _>>()?;
    }
    // A command that answered its own calls would get past Rhizo's check of them.
    let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let supervising = SeccompRule::new(vec![argument(1, SeccompCmpOp::MaskedEq(listener), listener as i32)?])?;
    // One call could fill the disk before anything has noticed.
    let huge = SeccompCondition::new(3, SeccompCmpArgLen::Qword, SeccompCmpOp::Gt, 1 << 30)?;
    let mut refused = BTreeMap::from([
        (libc::SYS_socket, sockets),
        (libc::SYS_socketpair, datagrams().collect::<Result<_, _>>()?),
        (libc::SYS_seccomp, vec![supervising]),
        (libc::SYS_fallocate, vec![SeccompRule::new(vec![huge])?]),
    ]);
    // A ring can make sockets out of this filter's sight, and the keyring holds credentials.
    for call in [libc::SYS_io_uring_setup, libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key] {
        refused.insert(call, Vec::new());
    }
    if cfg!(target_arch = "x86_64") {
        let calls: Vec<i64> = refused.keys().copied().chain([libc::SYS_connect]).collect();
        refused.extend(calls.into_iter().map(|call| (call | X32, Vec::new())));
    }
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(refused, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()
}

fn argument(place: u8, test: SeccompCmpOp, value: i32) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(place, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())
}
