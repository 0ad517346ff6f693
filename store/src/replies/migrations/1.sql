-- `digest` is that of the owner and the key. `position` counts an owner's keys.
CREATE TABLE idempotency_keys (
    digest text PRIMARY KEY,
    tenant text NOT NULL,
    since_ms bigint NOT NULL,
    position bigint NOT NULL,
    expires_ms bigint NOT NULL,
    -- JSON: what the first request has fixed when it came, and when it left the queue.
    claim text NOT NULL,
    start text
);
CREATE INDEX idempotency_keys_by_owner ON idempotency_keys (tenant, since_ms, position);
CREATE INDEX idempotency_keys_by_expiry ON idempotency_keys (expires_ms);

-- `position` is the sum of the `bytes` that the owner had stored before.
CREATE TABLE responses (
    id text PRIMARY KEY,
    tenant text NOT NULL,
    since_ms bigint NOT NULL,
    position bigint NOT NULL,
    bytes bigint NOT NULL,
    expires_ms bigint NOT NULL,
    model text NOT NULL,
    -- The server that runs `job`, until that has ended.
    runner text,
    -- The call that has erased the rest.
    deleted_by text,
    response text,
    job text,
    input text,
    events text
);
CREATE INDEX responses_by_owner ON responses (tenant, since_ms, position);
CREATE INDEX responses_by_expiry ON responses (expires_ms);
CREATE INDEX running_responses ON responses (runner, tenant) WHERE runner IS NOT NULL;
