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
