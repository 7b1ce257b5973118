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
