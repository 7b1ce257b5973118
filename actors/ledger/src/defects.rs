//! Defects that a test can plant, to show that the simulator catches them.
//!
//! Without the `planted-defects` feature none can be planted, and the compiler drops their code.

/// A way to break a guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// Mail is acknowledged before it is committed.
    AcknowledgeBeforeCommit,
    /// A copy of an answered task counts as new.
    NoDeduplication,
    /// A reply is taken from any member.
    AnyReplier,
    /// A call that a crash cut off is started again, whatever its label.
    ReissueUnsafeCall,
    /// A root may send any number of tasks.
    NoTaskLimit,
    /// A spawned agent keeps its template's grants.
    ChildKeepsGrants,
    /// Each entry of the outbox is sent only once.
    NoRetry,
    /// After a restart, a call that was waiting for a person counts as allowed.
    PendingCountsAsAllowed,
    /// What a person allowed for a task goes for any task that names the same root.
    BorrowedPermission,
    /// A resumed session is not told that its background processes have died.
    ForgetLostProcesses,
    /// A model request is admitted as if no other were under way.
    IgnoreReservations,
    /// A model request that a crash cut off is not charged.
    ForgiveCutRequests,
    /// A task takes a share to another node, and its root may still spend that.
    LendWithoutSettingAside,
    /// What a task has seen of a file does not outlast a restart.
    ForgetFilesSeen,
    /// A workspace whose release a crash cut off stays leased.
    ForgetLeases,
    /// The id of a pruned mail is forgotten before the mail has expired.
    ForgetPrunedMail,
    /// Extensions' timers do not outlast a restart.
    ForgetTimers,
    /// A `mesh.merge` that a crash cut off makes a second worktree.
    MergeAnew,
    /// A node that was restored from a backup goes on as if it had only crashed.
    IgnoreRollback,
    /// A peer tells a restored node that it has caught up, and repeats nothing.
    RepeatNothing,
    /// A resumed handler's reads are made again, instead of being answered from its record.
    RereadOnResume,
    /// A resumed handler may have a new effect in place of one that it had.
    IgnoreDivergence,
    /// Mail whose id was deleted under a clock that was ahead counts as new once that clock is corrected.
    TrustCorrectedClock,
    /// A session asks a provider that has just told another to wait.
    BackOffAlone,
    /// A wait for a provider does not outlast a restart.
    ForgetRetries,
    /// A model request that was refused before any output is charged.
    ChargeRefusals,
    /// Each try of a step has an idempotency key of its own.
    NewKeyForEachTry,
    /// A step is tried again although its unsafe call may have run.
    RetryUnsafeStep,
    /// A sleep, a timeout or a backoff begins again after a restart.
    ForgetWaits,
    /// A signal goes to every wait for its name.
    RepeatSignal,
    /// A signal that comes before its wait is lost.
    DropEarlySignal,
    /// A signal is taken from any member.
    AnySignaller,
    /// Compensations run in the order that they were registered.
    CompensateFirstFirst,
    /// Compensations do not outlast a restart.
    ForgetCompensations,
    /// A task of a keyed session starts while another is open.
    IgnoreSessionTurns,
    /// The state of keyed sessions does not outlast a restart.
    ForgetSessionState,
    /// All senders share the keys of an agent's sessions.
    ShareSessionKeys,
    /// A follow-up points to too little of the conversation that it goes on with.
    CutSharedConversation,
    /// A task's record keeps only its latest call.
    RecordOverEarlierCall,
    /// A schedule's runs that were due while its node was down are never made.
    ForgetMissedRuns,
    /// After a restart, a schedule makes its last run again.
    RepeatLastRun,
    /// A schedule starts a run while its last one is open.
    OverlapRuns,
    /// What a hook has yet to be told does not outlast a restart.
    ForgetNotifications,
    /// A tool acts before its call's start has reached the disk.
    ActBeforeSync,
}

#[cfg(feature = "planted-defects")]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Defect>> = const { std::cell::Cell::new(None) };
}

/// Plants a defect in the simulations that this thread runs. Without the feature it does nothing.
pub fn plant(_defect: Option<Defect>) {
    #[cfg(feature = "planted-defects")]
    PLANTED.set(_defect);
}

/// The defect planted on this thread.
pub fn current() -> Option<Defect> {
    #[cfg(feature = "planted-defects")]
    return PLANTED.get();
    #[cfg(not(feature = "planted-defects"))]
    None
}

/// Whether this defect is planted on this thread.
pub fn planted(defect: Defect) -> bool {
    current() == Some(defect)
}
