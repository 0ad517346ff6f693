-- Checkpoints of replies, which a start finds if every process was killed.
CREATE INDEX running_requests ON requests (number) WHERE outcome = 'running';

-- With a shared store: how far this server, as `node`, may bill a tenant in the month, out of `budget`.
CREATE TABLE leases (
    tenant TEXT PRIMARY KEY,
    node TEXT NOT NULL,
    month TEXT NOT NULL,
    budget INTEGER NOT NULL,
    ceiling INTEGER NOT NULL
) STRICT;
