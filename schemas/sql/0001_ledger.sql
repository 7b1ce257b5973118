-- Ids and keys are blobs, times are milliseconds since the Unix epoch, and structured values are JSON text.

CREATE TABLE node (
    mesh  BLOB NOT NULL,
    id    BLOB NOT NULL,
    clock INTEGER NOT NULL  -- the latest time at which anything was committed
) STRICT;

-- Every roster ever in force, for audit. `nodes` is what they amount to.
CREATE TABLE rosters (
    epoch     INTEGER PRIMARY KEY,
    bytes     BLOB NOT NULL,
    signature BLOB NOT NULL
) STRICT;

CREATE TABLE nodes (
    id      BLOB PRIMARY KEY,
    name    TEXT NOT NULL,
    current INTEGER NOT NULL,
    backlog INTEGER NOT NULL DEFAULT 0  -- its rows in the outbox
) STRICT, WITHOUT ROWID;

-- The public half of each ticket that this node has issued, and who has joined with it.
CREATE TABLE tickets (
    key     BLOB PRIMARY KEY,
    expires INTEGER NOT NULL,
    node    BLOB
) STRICT, WITHOUT ROWID;

-- Every membership record ever in force, for audit. `members` is what they amount to.
CREATE TABLE member_records (
    node      BLOB NOT NULL,
    key       BLOB NOT NULL,
    version   INTEGER NOT NULL,
    bytes     BLOB NOT NULL,
    signature BLOB NOT NULL,
    PRIMARY KEY (key, node, version)
) STRICT;

CREATE TABLE members (
    node        BLOB NOT NULL,
    key         BLOB NOT NULL,
    version     INTEGER NOT NULL,
    name        TEXT NOT NULL,
    description TEXT NOT NULL,
    remote      INTEGER NOT NULL,
    removed     INTEGER NOT NULL,
    PRIMARY KEY (key, node)
) STRICT, WITHOUT ROWID;
CREATE INDEX members_by_name ON members (name) WHERE NOT removed;

-- What only its home node knows of a member.
CREATE TABLE agents (
    key      BLOB PRIMARY KEY,
    salt     BLOB NOT NULL,  -- with the node's secret, gives the agent's
    fleet    TEXT,           -- which of the project's fleet files it is of; the operator is of all
    template TEXT NOT NULL,  -- the fleet's agent whose executor it runs
    creator  BLOB,           -- these three are set for a spawned agent
    session  BLOB,
    request  TEXT,
    open     INTEGER NOT NULL DEFAULT 0  -- its open jobs: the mailbox's length
) STRICT, WITHOUT ROWID;
CREATE INDEX agents_by_request ON agents (creator, request) WHERE creator IS NOT NULL;

-- Mail sent from or admitted by this node, as signed. Of one that was pruned before it expired, `bytes` is only a hash.
CREATE TABLE mail (
    seq       INTEGER PRIMARY KEY,
    id        BLOB NOT NULL,
    sender    BLOB NOT NULL,
    bytes     BLOB NOT NULL,
    signature BLOB NOT NULL,
    refusal   TEXT,    -- a task that was refused for good stays refused
    forget_at INTEGER  -- set once it is pruned
) STRICT;
CREATE UNIQUE INDEX mail_by_id ON mail (id, sender);

-- What other nodes have yet to acknowledge.
CREATE TABLE outbox (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    node    BLOB NOT NULL,
    digest  BLOB NOT NULL,
    item    BLOB NOT NULL,
    task    BLOB,  -- set if the item opens a task
    expires INTEGER NOT NULL,
    about   BLOB   -- the key of the member, or of the mesh, whose latest record it is
) STRICT;
CREATE INDEX outbox_by_subject ON outbox (about, node) WHERE about IS NOT NULL;
CREATE UNIQUE INDEX outbox_by_digest ON outbox (digest, node);
CREATE INDEX outbox_by_expiry ON outbox (expires);
CREATE TRIGGER outbox_grew AFTER INSERT ON outbox
BEGIN UPDATE nodes SET backlog = backlog + 1 WHERE id = new.node; END;
CREATE TRIGGER outbox_shrank AFTER DELETE ON outbox
BEGIN UPDATE nodes SET backlog = backlog - 1 WHERE id = old.node; END;

-- The account of each tree of tasks.
CREATE TABLE roots (
    task   BLOB PRIMARY KEY,
    share  TEXT NOT NULL,
    tasks  INTEGER NOT NULL DEFAULT 0,
    notes  INTEGER NOT NULL DEFAULT 0,
    agents INTEGER NOT NULL DEFAULT 0,
    spend  TEXT,
    paused INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;

-- What the mesh, an agent or a task with its own budget has spent since a time. Only such a task's has `budget`.
CREATE TABLE accounts (
    name   TEXT PRIMARY KEY,
    since  INTEGER NOT NULL,
    spend  TEXT NOT NULL,
    budget TEXT
) STRICT, WITHOUT ROWID;

-- The share that each task has taken to another node, and the accounts that it came from. `lent` has their sums.
CREATE TABLE loans (
    task BLOB PRIMARY KEY,
    loan TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE lent (
    account TEXT PRIMARY KEY,
    loans   INTEGER NOT NULL,
    amount  TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The most that each model request under way can cost, and the accounts that it counts against.
CREATE TABLE reservations (
    task        BLOB PRIMARY KEY,
    reservation TEXT NOT NULL
) STRICT, WITHOUT ROWID;

-- The sender's side of a task. Its input and result are in the mail.
CREATE TABLE delegations (
    task           BLOB PRIMARY KEY,
    mail           INTEGER NOT NULL,
    sender         BLOB NOT NULL,
    session        BLOB,
    recipient_node BLOB NOT NULL,
    recipient      BLOB NOT NULL,
    root           BLOB NOT NULL,
    parent         BLOB,
    deadline       INTEGER NOT NULL,
    accepted       INTEGER NOT NULL,
    outcome        TEXT,
    reply          INTEGER,  -- the mail that settled it; without one, `error` says what did
    error          TEXT,
    spend          TEXT      -- set by the first reply from its recipient, even a late one
) STRICT, WITHOUT ROWID;
CREATE INDEX open_delegations_by_parent ON delegations (parent) WHERE outcome IS NULL;
CREATE INDEX open_delegations_by_deadline ON delegations (deadline, mail) WHERE outcome IS NULL;

-- Idempotency keys of tasks and notes. `scope` is the sending job's task, or empty for the operator.
CREATE TABLE requests (
    scope       BLOB NOT NULL,
    key         TEXT NOT NULL,
    fingerprint BLOB NOT NULL,
    task        BLOB NOT NULL,
    PRIMARY KEY (scope, key)
) STRICT, WITHOUT ROWID;

-- The recipient's side of a task or note.
CREATE TABLE jobs (
    task        BLOB PRIMARY KEY,
    mail        INTEGER NOT NULL,
    agent       BLOB NOT NULL,
    session     BLOB NOT NULL,
    sender_node BLOB NOT NULL,
    sender      BLOB NOT NULL,
    reply_to    BLOB,  -- the sender's session
    note        INTEGER NOT NULL,
    root        BLOB NOT NULL,
    deadline    INTEGER NOT NULL,
    expires     INTEGER NOT NULL,  -- the sender's deadline, which may be later
    started     INTEGER NOT NULL DEFAULT 0,
    crashes     INTEGER NOT NULL DEFAULT 0,
    spend       TEXT,  -- its own, and what its delegations settled
    open        INTEGER NOT NULL DEFAULT 1
) STRICT, WITHOUT ROWID;
CREATE INDEX open_jobs_by_agent ON jobs (agent, mail) WHERE open;
CREATE INDEX open_jobs_by_root ON jobs (root) WHERE open;
CREATE INDEX open_notes_by_root ON jobs (root) WHERE open AND note;
CREATE INDEX open_jobs_by_deadline ON jobs (deadline, mail) WHERE open;

-- The jobs that work in a folder other than the project's. Several may share one.
CREATE TABLE workspaces (
    task   BLOB PRIMARY KEY,
    place  TEXT NOT NULL,
    branch TEXT,                       -- set once it exists
    leased INTEGER NOT NULL DEFAULT 0  -- from before its session starts until its changes are committed
) STRICT, WITHOUT ROWID;
CREATE INDEX leased_workspaces ON workspaces (task) WHERE leased;

-- Cancels that overtook their tasks.
CREATE TABLE early_cancels (
    task   BLOB NOT NULL,
    sender BLOB NOT NULL,
    PRIMARY KEY (task, sender)
) STRICT, WITHOUT ROWID;

-- Calls with effects of open jobs. One without a result has started and not finished.
CREATE TABLE calls (
    task      BLOB NOT NULL,
    key       TEXT NOT NULL,
    result    TEXT,
    operation TEXT,  -- these two are set until it has a result
    since     INTEGER,
    PRIMARY KEY (task, key)
) STRICT;

-- Calls of open jobs that a person was asked about. One without a decision still waits.
CREATE TABLE approvals (
    id       BLOB PRIMARY KEY,
    task     BLOB NOT NULL,
    request  TEXT NOT NULL,
    decision TEXT
) STRICT;
CREATE INDEX approvals_by_task ON approvals (task);

-- What a person has allowed for the rest of a root task. `scope` is a hash of the operation, and of any command.
CREATE TABLE allowances (
    root  BLOB NOT NULL,
    scope BLOB NOT NULL,
    PRIMARY KEY (root, scope)
) STRICT, WITHOUT ROWID;

-- The background processes of open jobs that were not seen to end. One is `lost` once its session has been told so.
CREATE TABLE processes (
    task   BLOB NOT NULL,
    handle TEXT NOT NULL,
    lost   INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (task, handle)
) STRICT, WITHOUT ROWID;

-- What a session's model is to be told before its next request.
CREATE TABLE notices (
    seq    INTEGER PRIMARY KEY,
    task   BLOB NOT NULL,
    text   TEXT NOT NULL,
    steers INTEGER NOT NULL  -- the task does not end before its model has read it
) STRICT;
CREATE INDEX notices_by_task ON notices (task);

-- What the calls of a pass, or a direct call, have collected for the model. `origin` names the call.
CREATE TABLE images (
    task      BLOB NOT NULL,
    execution TEXT NOT NULL,
    place     INTEGER NOT NULL,
    origin    TEXT NOT NULL,
    image     TEXT NOT NULL,
    PRIMARY KEY (task, execution, place)
) STRICT;

-- The inputs of unfinished passes. Step 0 holds the source.
CREATE TABLE journal (
    task  BLOB NOT NULL,
    pass  TEXT NOT NULL,
    step  INTEGER NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (task, pass, step)
) STRICT;

-- A model is sent the messages from the last one that `opens`, which holds a summary of those before.
CREATE TABLE transcript (
    session BLOB NOT NULL,
    place   INTEGER NOT NULL,
    message TEXT NOT NULL,
    opens   INTEGER NOT NULL,
    PRIMARY KEY (session, place)
) STRICT;

CREATE TABLE extension_state (
    extension TEXT NOT NULL,
    key       TEXT NOT NULL,
    value     TEXT NOT NULL,
    PRIMARY KEY (extension, key)
) STRICT;

CREATE TABLE extension_status (
    extension TEXT PRIMARY KEY,
    text      TEXT NOT NULL,
    at        INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- What an extension is yet to be called for: a timer, or with `task` its deactivation once that has ended and has no workspace.
CREATE TABLE alarms (
    seq       INTEGER PRIMARY KEY AUTOINCREMENT,
    extension TEXT NOT NULL,
    name      TEXT,
    due       INTEGER NOT NULL,
    task      BLOB,
    alarm     TEXT NOT NULL,
    UNIQUE (extension, name)
) STRICT;
CREATE INDEX alarms_by_due ON alarms (due);

CREATE TABLE events (
    seq  INTEGER PRIMARY KEY AUTOINCREMENT,
    at   INTEGER NOT NULL,
    root BLOB,
    task BLOB,
    kind TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_root ON events (root) WHERE root IS NOT NULL;
