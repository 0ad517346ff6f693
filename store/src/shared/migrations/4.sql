-- `digest` is that of the owner and the key. `position` counts an owner's keys.
CREATE TABLE standfast.idempotency_keys (
    digest text PRIMARY KEY,
    tenant text NOT NULL,
    since_ms bigint NOT NULL,
    position bigint NOT NULL,
    expires_ms bigint NOT NULL,
    -- JSON: what the first request has fixed when it came, and when it left the queue.
    claim text NOT NULL,
    start text
);
CREATE INDEX idempotency_keys_by_owner ON standfast.idempotency_keys (tenant, since_ms, position);
CREATE INDEX idempotency_keys_by_expiry ON standfast.idempotency_keys (expires_ms);

-- `position` is the sum of the `bytes` that the owner had stored before.
CREATE TABLE standfast.responses (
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
CREATE INDEX responses_by_owner ON standfast.responses (tenant, since_ms, position);
CREATE INDEX responses_by_expiry ON standfast.responses (expires_ms);
CREATE INDEX running_responses ON standfast.responses (runner, tenant) WHERE runner IS NOT NULL;

-- What each server's own ledger has for a repeatable request.
CREATE TABLE standfast.runs (
    id text,
    node text,
    day text COLLATE "C" NOT NULL,
    tokens bigint NOT NULL,
    PRIMARY KEY (id, node)
);
CREATE INDEX ON standfast.runs (day);

CREATE FUNCTION standfast.add_to_day(member text, bill standfast.requests, sign integer)
RETURNS void LANGUAGE sql AS $$
    INSERT INTO standfast.days AS days VALUES (
        substr(bill.time, 1, 10), bill.tenant, bill.key, bill.model, sign, sign * (bill.outcome = 'failed')::integer,
        sign * bill.prompt_tokens, sign * bill.cached_tokens, sign * bill.completion_tokens,
        member, (SELECT deliveries FROM standfast.store)
    ) ON CONFLICT (tenant, day, key, node, md5(model)) DO UPDATE SET
        requests = days.requests + excluded.requests,
        failed = days.failed + excluded.failed,
        prompt_tokens = days.prompt_tokens + excluded.prompt_tokens,
        cached_tokens = days.cached_tokens + excluded.cached_tokens,
        completion_tokens = days.completion_tokens + excluded.completion_tokens,
        delivery = excluded.delivery;
$$;

-- A server's budget counts its own ledger and the other nodes' days. Several ledgers can have a repeatable request, so
-- its one bill goes to the node '', which hands each server the tokens of that server's run. What is counted twice
-- thus stays there as a negative sum.
CREATE FUNCTION standfast.deliver_all(member text, last_number bigint, bills json, older_days json, repeatable json)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    bill standfast.requests;
    kept standfast.requests;
    run standfast.runs;
    share standfast.requests;
BEGIN
    PERFORM standfast.deliver(member, last_number, bills, older_days);
    FOR bill IN SELECT * FROM json_populate_recordset(NULL::standfast.requests, repeatable) LOOP
        SELECT * INTO kept FROM standfast.requests WHERE id = bill.id;
        IF kept.id IS NULL
            OR (bill.prompt_tokens + bill.completion_tokens, bill.outcome = 'complete', bill.outcome <> 'running')
            > (kept.prompt_tokens + kept.completion_tokens, kept.outcome = 'complete', kept.outcome <> 'running')
        THEN
            IF kept.id IS NOT NULL THEN
                DELETE FROM standfast.requests WHERE id = bill.id;
                PERFORM standfast.add_to_day('', kept, -1);
            END IF;
            INSERT INTO standfast.requests
                (id, time, tenant, key, model, outcome, prompt_tokens, cached_tokens, completion_tokens)
            VALUES (
                bill.id, bill.time, bill.tenant, bill.key, bill.model, bill.outcome,
                bill.prompt_tokens, bill.cached_tokens, bill.completion_tokens
            );
            PERFORM standfast.add_to_day('', bill, 1);
        END IF;

        share := bill;
        share.outcome := 'running';
        share.cached_tokens := 0;
        share.completion_tokens := 0;
        DELETE FROM standfast.runs WHERE id = bill.id AND node = member RETURNING * INTO run;
        IF run.id IS NOT NULL THEN
            share.time := run.day;
            share.prompt_tokens := run.tokens;
            PERFORM standfast.add_to_day(member, share, -1), standfast.add_to_day('', share, 1);
        END IF;
        share.time := substr(bill.time, 1, 10);
        share.prompt_tokens := bill.prompt_tokens + bill.completion_tokens;
        PERFORM standfast.add_to_day(member, share, 1), standfast.add_to_day('', share, -1);
        INSERT INTO standfast.runs VALUES (bill.id, member, share.time, share.prompt_tokens);
    END LOOP;
    DELETE FROM standfast.runs WHERE day < to_char(now() - interval '35 days', 'YYYY-MM-DD');
END
$$;
