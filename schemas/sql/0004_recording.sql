-- What a tree's calls were answered, and the masked form of each of its texts that holds a secret.
CREATE TABLE recorded (
    root  BLOB NOT NULL,
    task  BLOB NOT NULL,
    key   TEXT NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (root, task, key)
) STRICT;

-- How many bytes of that a tree has. It is null for one whose record is not whole.
ALTER TABLE roots ADD COLUMN recorded INTEGER DEFAULT 0;
UPDATE roots SET recorded = NULL;
