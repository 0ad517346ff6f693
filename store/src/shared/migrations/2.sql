-- What each server serves. It is `touched` in every round, and stays after the server has gone.
CREATE TABLE standfast.servers (
    node text PRIMARY KEY,
    models text[] NOT NULL,
    has_file boolean NOT NULL,
    joined timestamptz NOT NULL,
    touched timestamptz NOT NULL
);

-- The tenants of each server's configuration file.
CREATE TABLE standfast.configured_tenants (node text, tenant text, PRIMARY KEY (node, tenant));
CREATE INDEX ON standfast.configured_tenants (tenant);

CREATE FUNCTION standfast.announce(member text, model_ids json, with_file boolean, names json)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO standfast.servers VALUES (member, ARRAY(SELECT json_array_elements_text(model_ids)), with_file, now(), now())
    ON CONFLICT (node) DO UPDATE SET models = excluded.models, has_file = with_file, touched = now();

    DELETE FROM standfast.configured_tenants WHERE node = member;
    INSERT INTO standfast.configured_tenants SELECT member, json_array_elements_text(names);
$$;
