-- When each schedule of a fleet is next due. `due` is null for one that never is again.
CREATE TABLE schedules (
    fleet     TEXT NOT NULL,
    name      TEXT NOT NULL,
    timing    TEXT NOT NULL,
    recipient TEXT NOT NULL,
    due       INTEGER,
    last_run  BLOB,
    PRIMARY KEY (fleet, name)
) STRICT;

-- What a fleet's hooks have yet to be told. A row is written with its event, and deleted once the hook has taken it.
CREATE TABLE notifications (
    id       BLOB PRIMARY KEY,
    fleet    TEXT NOT NULL,
    hook     TEXT NOT NULL,
    body     TEXT NOT NULL,
    due      INTEGER NOT NULL,
    failures INTEGER NOT NULL DEFAULT 0,
    problem  TEXT
) STRICT;
CREATE INDEX notifications_by_hook ON notifications (fleet, hook, due);
