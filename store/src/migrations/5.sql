-- When each name last changed its owner, which is when it lost its keys. What was stored before belongs to nobody.
CREATE TABLE owners (tenant TEXT PRIMARY KEY, since_ms INTEGER NOT NULL, revision INTEGER NOT NULL) STRICT;
CREATE INDEX owners_by_revision ON owners (revision);
