-- The versions of each file that a conversation has last read or written. `task` is its first.
CREATE TABLE files_seen (
    task     BLOB NOT NULL,
    path     TEXT NOT NULL,
    versions TEXT NOT NULL,
    PRIMARY KEY (task, path)
) STRICT, WITHOUT ROWID;

-- A permission is for the work under one task of this node: a root, or a task that another node sent.
-- One that is kept under another node's root could be used by any node that names that root.
DELETE FROM allowances WHERE root NOT IN (SELECT task FROM jobs);
ALTER TABLE allowances RENAME COLUMN root TO origin;

-- What its agent was granted when an open job first started.
ALTER TABLE jobs ADD COLUMN grants TEXT;

-- The most that any agent of a tree is granted, by module.
ALTER TABLE roots ADD COLUMN ceiling TEXT;

-- Set while the fleet in force lacks its template, or that of an agent that spawned it.
ALTER TABLE agents ADD COLUMN absent INTEGER NOT NULL DEFAULT 0;

-- The trees for which nobody can be asked: until the node stops, or for good if it `lasts`.
CREATE TABLE unattended (
    root  BLOB PRIMARY KEY,
    lasts INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- What those trees were denied, until the operator has been told.
CREATE TABLE denials (
    root   BLOB NOT NULL,
    denial TEXT NOT NULL
) STRICT;
CREATE INDEX denials_by_root ON denials (root);

-- How often the ledger was opened, and in which file. A copy that is opened gives itself away by one of the two.
CREATE TABLE openings (
    one     INTEGER PRIMARY KEY CHECK (one = 1),
    count   INTEGER NOT NULL,
    file    TEXT NOT NULL,
    is_copy INTEGER NOT NULL  -- until the node has noticed that
) STRICT;

-- How many marks each run of this node has given its peers. A mark beyond that was made by a later state.
CREATE TABLE runs (
    id    BLOB PRIMARY KEY,
    marks INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The acknowledgement that has each peer's latest mark.
CREATE TABLE peer_marks (
    node      BLOB PRIMARY KEY,
    bytes     BLOB NOT NULL,
    signature BLOB NOT NULL
) STRICT;

-- The latest time that this ledger was found to be an earlier state. The id says when, and `epoch` is the roster that it had.
CREATE TABLE rollback (
    one     INTEGER PRIMARY KEY CHECK (one = 1),
    id      BLOB NOT NULL,
    epoch   INTEGER NOT NULL,
    is_open INTEGER NOT NULL  -- no timer fires and no work of other nodes starts until the operator accepts it
) STRICT;

-- The peers that are asked to repeat themselves. Mail that one made up to `answered`, by its clock, may have been here before.
CREATE TABLE asked_peers (
    node     BLOB PRIMARY KEY,
    answered INTEGER
) STRICT, WITHOUT ROWID;

-- The latest rollback of each peer for which this node has repeated itself, and the last entry of the outbox that this took.
CREATE TABLE peer_rollbacks (
    node   BLOB PRIMARY KEY,
    id     BLOB NOT NULL,
    at     INTEGER NOT NULL,
    outbox INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The jobs whose trees wait for the operator after a rollback. One is `in_doubt` if the lost state may have worked on it.
CREATE TABLE held_jobs (
    task     BLOB PRIMARY KEY,
    root     BLOB NOT NULL,
    in_doubt INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX held_jobs_by_root ON held_jobs (root);

-- The times from which the node's clock was set back. Only the latest of them matters.
CREATE TABLE setbacks (
    was INTEGER NOT NULL
) STRICT;

-- Of each sender's mail whose ids were deleted, the highest id and the latest expiry. An empty sender stands for all.
-- A clock that was ahead deletes ids too soon, and this keeps their copies out once it is corrected.
CREATE TABLE forgotten (
    sender  BLOB PRIMARY KEY,
    id      BLOB NOT NULL,
    expires INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- A ledger that is ahead already may have deleted the id of any mail made so far. An id begins with its time.
INSERT INTO forgotten
SELECT x'', unhex(printf('%012x', unixepoch() * 1000) || 'ffffffffffffffffffff'), clock
FROM node WHERE clock > (unixepoch() + 60) * 1000;

ALTER TABLE alarms ADD COLUMN set_at INTEGER;

-- A cancel that finds no open task, whether early or late, counts against its sender's node until it expires.
ALTER TABLE early_cancels ADD COLUMN node BLOB;
ALTER TABLE early_cancels ADD COLUMN expires INTEGER;
CREATE INDEX early_cancels_by_node ON early_cancels (node, expires);

-- An open job's failed model requests, its wait for the next try, and the fallback that it uses.
CREATE TABLE retries (
    task    BLOB PRIMARY KEY,
    retries TEXT NOT NULL
) STRICT, WITHOUT ROWID;
