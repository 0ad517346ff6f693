-- One row, once a server has run here: what its command and its configuration file asked for.
CREATE TABLE configuration (
    -- It rises with each change to this table or the next.
    number INTEGER NOT NULL,
    -- JSON: the ids of its models.
    models TEXT NOT NULL,
    has_file INTEGER NOT NULL
) STRICT;

-- The names that the configuration file has had. `revision` is that at which one last came or went.
-- A name is `new` until a shared store has been asked whether it had an earlier owner.
CREATE TABLE configured_tenants (
    name TEXT PRIMARY KEY,
    state TEXT NOT NULL CHECK (state IN ('new', 'present', 'gone')),
    revision INTEGER NOT NULL
) STRICT;
CREATE INDEX configured_tenants_by_revision ON configured_tenants (revision);
CREATE INDEX new_configured_tenants ON configured_tenants (name) WHERE state = 'new';
