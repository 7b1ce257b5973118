-- A cancel that finds no open task, whether early or late, counts against its sender's node until it expires.
ALTER TABLE early_cancels ADD COLUMN node BLOB;
ALTER TABLE early_cancels ADD COLUMN expires INTEGER;
CREATE INDEX early_cancels_by_node ON early_cancels (node, expires);
