-- Why an open job has no session: 1 while it is parked, and 2 while it is in line behind another of its keyed session.
ALTER TABLE jobs ADD COLUMN rest INTEGER NOT NULL DEFAULT 0;

ALTER TABLE jobs ADD COLUMN keyed_session BLOB;
CREATE INDEX open_jobs_by_keyed_session ON jobs (keyed_session, rest, mail) WHERE open AND keyed_session IS NOT NULL;

-- Set for a job that runs compensations, and for whatever that sends. Such jobs outlast their root.
ALTER TABLE jobs ADD COLUMN compensates INTEGER NOT NULL DEFAULT 0;

-- Set from a graceful shutdown until the job's next start: 1 if it was waiting then, and 0 if it was at work.
ALTER TABLE jobs ADD COLUMN was_waiting INTEGER;

-- The timers and awaited signals of open jobs. Nobody is woken for one that is not `open`.
CREATE TABLE waits (
    task   BLOB NOT NULL,
    key    TEXT NOT NULL,
    signal TEXT,
    since  INTEGER NOT NULL,
    due    INTEGER,
    open   INTEGER NOT NULL,
    PRIMARY KEY (task, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX open_waits_by_due ON waits (due) WHERE open;

-- The signals that open jobs were sent. A value is in its mail, and `taken_by` is the key of the wait that has it.
CREATE TABLE signals (
    task     BLOB NOT NULL,
    mail     INTEGER NOT NULL,
    name     TEXT NOT NULL,
    taken_by TEXT,
    PRIMARY KEY (task, mail)
) STRICT, WITHOUT ROWID;

-- The idempotency keys of the signals that this node has sent, kept for as long as their task is.
CREATE TABLE sent_signals (
    task        BLOB NOT NULL,
    key         TEXT NOT NULL,
    number      INTEGER NOT NULL,
    mail_id     BLOB NOT NULL,
    fingerprint BLOB NOT NULL,
    PRIMARY KEY (task, key)
) STRICT, WITHOUT ROWID;

-- The named steps of open jobs.
CREATE TABLE steps (
    task  BLOB NOT NULL,
    name  TEXT NOT NULL,
    state TEXT NOT NULL,
    PRIMARY KEY (task, name)
) STRICT;

-- The calls that would undo a job's work. `key` names the call that registered one.
CREATE TABLE compensations (
    task   BLOB NOT NULL,
    number INTEGER NOT NULL,
    key    TEXT NOT NULL,
    call   TEXT NOT NULL,
    ended  TEXT,
    PRIMARY KEY (task, key)
) STRICT;

-- The jobs that have ended, and whose replies wait until the job `runner` has run their compensations.
CREATE TABLE undoings (
    task   BLOB PRIMARY KEY,
    runner BLOB NOT NULL UNIQUE,
    ending TEXT NOT NULL
) STRICT;

-- How a task's compensations ended, from its reply, even a late one.
ALTER TABLE delegations ADD COLUMN compensations TEXT;

-- The key of a task's session, if the task went to another node.
ALTER TABLE delegations ADD COLUMN session_key TEXT;
CREATE INDEX unaccepted_by_session_key ON delegations (session_key, sender, recipient, mail)
WHERE session_key IS NOT NULL AND NOT accepted AND outcome IS NULL;

-- What one sender keeps with one agent under one key. Its id is that of its first task.
CREATE TABLE keyed_sessions (
    id          BLOB PRIMARY KEY,
    agent       BLOB NOT NULL,
    sender_node BLOB NOT NULL,
    sender      BLOB NOT NULL,
    key         TEXT NOT NULL,
    latest_task BLOB NOT NULL,
    used_at     INTEGER NOT NULL,
    transcript  BLOB  -- the session whose transcript ends its conversation
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX keyed_sessions_by_key ON keyed_sessions (agent, key, sender, sender_node);
CREATE INDEX keyed_sessions_by_transcript ON keyed_sessions (transcript) WHERE transcript IS NOT NULL;

CREATE TABLE session_state (
    keyed_session BLOB NOT NULL,
    key           TEXT NOT NULL,
    value         TEXT NOT NULL,
    PRIMARY KEY (keyed_session, key)
) STRICT;

-- A follow-up's conversation begins with the places `first` to `last` of an earlier one, which are not copied.
CREATE TABLE follow_ups (
    session BLOB PRIMARY KEY,
    earlier BLOB NOT NULL,
    first   INTEGER NOT NULL,
    last    INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX follow_ups_by_earlier ON follow_ups (earlier);

-- The transcripts of pruned tasks that a follow-up or a keyed session still needs.
CREATE TABLE kept_transcripts (
    session BLOB PRIMARY KEY
) STRICT, WITHOUT ROWID;
