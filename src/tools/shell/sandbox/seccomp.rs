//! The system calls that both backends refuse.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// The flag that marks a call of the x32 interface, which has the same architecture but other numbers.
const X32: i64 = 0x4000_0000;

/// Refuses all sockets but those of IP, if `with_ip`, and connected pairs. A Unix socket would reach the host's services.
pub(super) fn filter(with_ip: bool) -> Result<BpfProgram, seccompiler::BackendError> {
    let argument = |place, test, value: i32| {
        SeccompCondition::new(place, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())
    };
    let others = [libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| argument(0, SeccompCmpOp::Ne, family));
    let sockets =
        if with_ip { vec![SeccompRule::new(others.into_iter().collect::<Result<_, _>>()?)?] } else { Vec::new() };
    // One of a pair of datagram sockets can send to any other.
    let datagrams = [libc::SOCK_DGRAM, libc::SOCK_RAW]
        .map(|kind| SeccompRule::new(vec![argument(1, SeccompCmpOp::MaskedEq(0xf), kind)?]));
    let mut refused = BTreeMap::from([
        (libc::SYS_socket, sockets),
        (libc::SYS_socketpair, datagrams.into_iter().collect::<Result<_, _>>()?),
    ]);
    // A ring can make sockets out of this filter's sight, and the keyring holds credentials.
    refused.extend(
        [libc::SYS_io_uring_setup, libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key]
            .map(|call| (call, Vec::new())),
    );
    if cfg!(target_arch = "x86_64") {
        refused.extend(refused.keys().map(|call| (call | X32, Vec::new())).collect::<Vec<_>>());
    }
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(refused, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()
}
