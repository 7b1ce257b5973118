-- The versions of each file that a conversation has last read or written. `task` is its first.
CREATE TABLE files_seen (
    task     BLOB NOT NULL,
    path     TEXT NOT NULL,
    versions TEXT NOT NULL,
    PRIMARY KEY (task, path)
) STRICT, WITHOUT ROWID;
