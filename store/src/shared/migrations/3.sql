-- As before, but a bill may supersede one with its id, by the rule of a server's own ledger.
CREATE OR REPLACE FUNCTION standfast.deliver(member text, last_number bigint, bills json, older_days json)
RETURNS void LANGUAGE sql AS $$
    -- This row's lock makes deliveries visible in the order of their numbers, on which readers' cursors rely.
    UPDATE standfast.store SET deliveries = deliveries + 1;

    WITH removed AS (
        DELETE FROM standfast.requests AS kept USING json_populate_recordset(NULL::standfast.requests, bills) AS bill
        WHERE kept.id = bill.id AND CASE
            WHEN kept.outcome = 'running' THEN bill.outcome <> 'running'
                OR bill.prompt_tokens + bill.completion_tokens > kept.prompt_tokens + kept.completion_tokens
            ELSE bill.outcome <> 'running' AND bill.time > kept.time
        END
        RETURNING kept.*
    )
    INSERT INTO standfast.days AS days
    SELECT substr(time, 1, 10), tenant, key, model, -count(*), -sum((outcome = 'failed')::integer),
        -sum(prompt_tokens), -sum(cached_tokens), -sum(completion_tokens), member, (SELECT deliveries FROM standfast.store)
    FROM removed GROUP BY 1, 2, 3, 4
    ON CONFLICT (tenant, day, key, node, md5(model)) DO UPDATE SET
        requests = days.requests + excluded.requests,
        failed = days.failed + excluded.failed,
        prompt_tokens = days.prompt_tokens + excluded.prompt_tokens,
        cached_tokens = days.cached_tokens + excluded.cached_tokens,
        completion_tokens = days.completion_tokens + excluded.completion_tokens,
        delivery = excluded.delivery;

    WITH added AS (
        INSERT INTO standfast.requests
            (id, time, tenant, key, model, outcome, prompt_tokens, cached_tokens, completion_tokens)
        SELECT id, time, tenant, key, model, outcome, prompt_tokens, cached_tokens, completion_tokens
        FROM json_populate_recordset(NULL::standfast.requests, bills)
        ON CONFLICT (id) DO NOTHING
        RETURNING *
    ), parts AS (
        SELECT day, tenant, key, model, requests, failed, prompt_tokens, cached_tokens, completion_tokens
        FROM json_populate_recordset(NULL::standfast.days, older_days)
        WHERE NOT EXISTS (SELECT FROM standfast.members WHERE node = member)
        UNION ALL
        SELECT substr(time, 1, 10), tenant, key, model, 1, (outcome = 'failed')::integer,
            prompt_tokens, cached_tokens, completion_tokens
        FROM added
    )
    INSERT INTO standfast.days AS days
    SELECT day, tenant, key, model, sum(requests), sum(failed),
        sum(prompt_tokens), sum(cached_tokens), sum(completion_tokens), member, (SELECT deliveries FROM standfast.store)
    FROM parts GROUP BY day, tenant, key, model
    ON CONFLICT (tenant, day, key, node, md5(model)) DO UPDATE SET
        requests = days.requests + excluded.requests,
        failed = days.failed + excluded.failed,
        prompt_tokens = days.prompt_tokens + excluded.prompt_tokens,
        cached_tokens = days.cached_tokens + excluded.cached_tokens,
        completion_tokens = days.completion_tokens + excluded.completion_tokens,
        delivery = excluded.delivery;

    INSERT INTO standfast.members VALUES (member, last_number) ON CONFLICT (node) DO UPDATE SET delivered = last_number;
$$;

-- A server's part of a tenant's budget, in the month that begins on the day `month`. Each figure is a total for that
-- month: what it has billed and reserved, the same with what waits there for room, and how far it may go.
CREATE TABLE standfast.leases (
    tenant text COLLATE "C",
    month text COLLATE "C",
    node text,
    used bigint NOT NULL,
    needed bigint NOT NULL,
    ceiling bigint NOT NULL,
    version bigint NOT NULL,
    touched timestamptz NOT NULL,
    PRIMARY KEY (tenant, month, node)
);
CREATE INDEX ON standfast.leases (node);
CREATE INDEX ON standfast.leases (touched) WHERE needed > ceiling;

-- The sums over the other servers. One that has billed more than its lease, or has none, counts for its bills.
CREATE FUNCTION standfast.leased_elsewhere(member text, first_day text, owner text)
RETURNS TABLE (servers bigint, used bigint, needed bigint, ceiling bigint, is_wanted boolean) LANGUAGE sql STABLE AS $$
    SELECT count(lease.node),
        coalesce(sum(greatest(lease.used, bills.tokens)), 0)::bigint,
        coalesce(sum(greatest(lease.used, bills.tokens, CASE WHEN is_fresh THEN lease.needed END)), 0)::bigint,
        coalesce(sum(greatest(lease.ceiling, bills.tokens)), 0)::bigint,
        coalesce(bool_or(is_fresh AND lease.needed > lease.ceiling), false)
    FROM (
        SELECT *, touched > now() - interval '5 seconds' AS is_fresh FROM standfast.leases
        WHERE tenant = owner AND month = first_day AND node <> member
    ) AS lease FULL JOIN (
        SELECT node, sum(prompt_tokens + completion_tokens) AS tokens FROM standfast.days
        WHERE tenant = owner AND day >= first_day AND node <> member GROUP BY node
    ) AS bills ON lease.node = bills.node
$$;

-- Grants each ceiling as far as the others leave room. A call that comes late finds another version, and does nothing.
CREATE FUNCTION standfast.lease(member text, first_day text, requests json)
RETURNS TABLE (tenant text, ceiling bigint) LANGUAGE sql AS $$
    SELECT FROM standfast.store FOR UPDATE;

    WITH granted AS (
        SELECT request.*, greatest(least(request.ceiling, request.budget - others.ceiling), 0) AS tokens
        FROM json_to_recordset(requests)
                AS request (tenant text, budget bigint, used bigint, needed bigint, ceiling bigint, version bigint),
            standfast.leased_elsewhere(member, first_day, request.tenant) AS others
    ), written AS (
        INSERT INTO standfast.leases AS kept
        SELECT tenant, first_day, member, used, needed, greatest(tokens, used), version + 1, now() FROM granted
        ON CONFLICT (tenant, month, node) DO UPDATE SET
            used = excluded.used, needed = excluded.needed, ceiling = excluded.ceiling,
            version = excluded.version, touched = now()
        WHERE kept.version = excluded.version - 1
        RETURNING kept.tenant
    )
    SELECT tenant, tokens FROM granted WHERE tenant IN (SELECT tenant FROM written);
$$;
