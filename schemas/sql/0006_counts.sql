-- The writer counts each agent's open jobs in memory, so that a commit writes a page less.
ALTER TABLE agents DROP COLUMN open;
