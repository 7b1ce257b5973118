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
