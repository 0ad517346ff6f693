-- Times are RFC 3339 text in UTC. A `revision` is the number of the audit entry that last changed the row.

CREATE TABLE audit (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail TEXT,
    call TEXT NOT NULL UNIQUE
) STRICT;

-- `terms` is JSON, and NULL once the tenant is deleted.
CREATE TABLE tenants (name TEXT PRIMARY KEY, terms TEXT, revision INTEGER NOT NULL) STRICT;
CREATE INDEX tenants_by_revision ON tenants (revision);
CREATE INDEX dedicated_tenants ON tenants (name) WHERE terms ->> 'dedicated';

CREATE TABLE keys (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    digest BLOB NOT NULL,
    label TEXT,
    created_at TEXT NOT NULL,
    expires_at TEXT,
    revoked_at TEXT,
    revision INTEGER NOT NULL
) STRICT;
CREATE INDEX keys_by_revision ON keys (revision);
CREATE INDEX keys_by_tenant ON keys (tenant);

CREATE TABLE models (id TEXT PRIMARY KEY, settings TEXT NOT NULL) STRICT;

CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    time TEXT NOT NULL,
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    outcome TEXT NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL
) STRICT;

-- The sums of `requests`. They stay if old requests are deleted.
CREATE TABLE days (
    day TEXT NOT NULL,
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    PRIMARY KEY (day, tenant, key, model)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER add_to_day AFTER INSERT ON requests BEGIN
    INSERT INTO days VALUES (
        substr(new.time, 1, 10), new.tenant, new.key, new.model,
        1, new.outcome = 'failed', new.prompt_tokens, new.cached_tokens, new.completion_tokens
    ) ON CONFLICT DO UPDATE SET
        requests = requests + 1,
        failed = failed + excluded.failed,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        completion_tokens = completion_tokens + excluded.completion_tokens;
END;

-- How far the spool has been copied into `requests`.
CREATE TABLE spool (position INTEGER NOT NULL) STRICT;
INSERT INTO spool VALUES (0);
