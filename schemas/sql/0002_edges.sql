-- An early cancel counts against its sender's node until it expires, and then goes with its mail.
-- Those of format 1 have none of these, and are left to `gc`.
ALTER TABLE early_cancels ADD COLUMN node BLOB;
ALTER TABLE early_cancels ADD COLUMN mail INTEGER;
ALTER TABLE early_cancels ADD COLUMN expires INTEGER;
CREATE INDEX early_cancels_by_node ON early_cancels (node, expires);
