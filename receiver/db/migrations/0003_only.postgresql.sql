-- Tasks and their intake
-- ----------------------

-- Version 0.2 gave the files of every PostgreSQL ledger this name. A new ledger has no rows yet.
INSERT INTO ledger_names SELECT 'receiver'
WHERE EXISTS (SELECT 1 FROM ledger_tasks) OR EXISTS (SELECT 1 FROM ledger_tokens)
    OR EXISTS (SELECT 1 FROM ledger_dispatchers) OR EXISTS (SELECT 1 FROM ledger_retention);

-- A page of the tasks with a label is read in the order of their numbers. SQLite's indexes end
-- with the number already.
DROP INDEX ledger_tasks_by_ref;
DROP INDEX ledger_tasks_by_topic;
CREATE INDEX ledger_tasks_by_ref ON ledger_tasks (substr(ref, 1, 200), number) WHERE ref IS NOT NULL;
CREATE INDEX ledger_tasks_by_topic ON ledger_tasks (substr(topic, 1, 200), number)
WHERE topic IS NOT NULL;


-- Restores
-- --------

-- The table has no key, so that pg_repack leaves its row alone. A publication needs this instead.
ALTER TABLE ledger_mark REPLICA IDENTITY FULL;
INSERT INTO ledger_mark (name) VALUES ('');

-- As `renew_mark`, unless this is a restored copy of an older format that has not been used since.
-- pg_restore makes tables in the order of their names, and adds their keys after their rows.
UPDATE ledger_mark SET name = concat_ws(' ',
    (SELECT oid FROM pg_database WHERE datname = current_database()), tableoid,
    txid_current() % 4294967296)
WHERE to_regclass('ledger_tasks') < to_regclass('ledger_counts') OR EXISTS (
    SELECT 1 FROM ledger_counts n, pg_constraint k
    WHERE k.conrelid = n.tableoid AND k.contype = 'p' AND age(n.xmin) BETWEEN 1 AND age(k.xmin) - 1
);


-- Enqueueing in a caller's own transaction
-- ----------------------------------------

-- Returns false, and stores nothing, if the key is known to have other content.
-- It has its owner's rights, so that a caller needs none on the tables. It keeps nothing in the
-- session and waits for no other caller, so a pooler may be in transaction mode.
CREATE FUNCTION try_enqueue(document text, trace text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on
SET enable_seqscan = off SET jit = off  -- a session keeps the plan that it made for an empty table
AS $$
DECLARE
    types CONSTANT jsonb := '{
        "content": "array", "key": "string", "source": "string", "ref": "string",
        "topic": "string", "deadline": "number", "account": "string", "context_id": "string",
        "metadata": "object", "extensions": "array", "reference_task_ids": "array",
        "accepted_output_modes": "array", "queue": "boolean"
    }';
    body jsonb;
    parts jsonb;
    problem text;
    key_hash text;
    content_hash text;
BEGIN
    IF octet_length(document) > 64 * 1024 * 1024 THEN
        problem := 'the document is larger than 64 MB. Send a large file by its URL';
    ELSE
        -- jsonb holds no NUL and no lone surrogate, so its texts get the form of db/text.py.
        -- The pattern leaves a pair of surrogates alone, and doubles a lone one's backslash.
        body := regexp_replace(
            replace(replace(replace(document, '\\', '\u005c'), '\u005c', '\\u005c'), '\u0000', '\\u0000'),
            '(\\ud[89ab]..\\ud[c-f]..)|(\\)(ud[89a-f]..)', '\1\2\2\3', 'gi'
        );
        IF jsonb_typeof(body) IS DISTINCT FROM 'object' THEN
            problem := 'the document must be a JSON object, such as {"content": "Hi", "key": "k"}';
        END IF;
    END IF;

    IF problem IS NULL THEN
        SELECT '{"source": "default"}' || coalesce(jsonb_object_agg(f.key, f.value), '{}') INTO body
        FROM jsonb_each(body) f WHERE f.value <> 'null';
        IF jsonb_typeof(body -> 'content') = 'string' THEN
            body := jsonb_set(body, '{content}', jsonb_build_array(body -> 'content'));
        END IF;
        SELECT CASE
            WHEN NOT types ? f.key THEN format('there is no field %L', left(f.key, 80))
            WHEN f.key = 'content' THEN 'content must be a text, or a list of one or more parts'
            WHEN f.value = '""' THEN format('%s must not be empty', f.key)
            ELSE format('%s must be a JSON %s', f.key, types ->> f.key)
        END INTO problem
        FROM jsonb_each('{"content": null, "key": null}' || body) f
        WHERE jsonb_typeof(f.value) IS DISTINCT FROM types ->> f.key
            OR (f.key = 'content' AND f.value = '[]')
            OR (f.key IN ('key', 'source', 'topic', 'account') AND f.value = '""');
    END IF;

    IF problem IS NULL THEN
        SELECT jsonb_agg(
            CASE jsonb_typeof(p.part) WHEN 'string' THEN jsonb_build_object('text', p.part)
            ELSE p.part END ORDER BY p.place
        ) INTO parts
        FROM jsonb_array_elements(body -> 'content') WITH ORDINALITY p (part, place);
        IF EXISTS (
            SELECT FROM jsonb_array_elements(parts) p (part)
            WHERE jsonb_typeof(p.part) <> 'object'
                OR NOT p.part ?| '{text,raw,url,data,file}'
        ) THEN
            problem := 'each part of content must be a text, or have one of text, raw, url and data';
        ELSIF length(body ->> 'source') > 64 THEN
            problem := 'the name of a source has at most 64 characters';
        ELSIF CAST(body ->> 'deadline' AS numeric) < 0 THEN
            problem := 'deadline must be a number of seconds from now';
        END IF;
    END IF;

    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a2a_receiver.enqueue: ' || problem;
    END IF;

    key_hash := encode(sha256(convert_to(concat(body -> 'source', body -> 'key'), 'UTF8')), 'hex');
    content_hash := encode(sha256(convert_to(
        concat(parts, body - CAST('{content,deadline,queue}' AS text[])), 'UTF8'
    )), 'hex');
    IF EXISTS (
        SELECT FROM a2a_receiver.ledger_enqueued
        WHERE enqueued_key = key_hash AND enqueued_content <> content_hash
        UNION ALL
        SELECT FROM a2a_receiver.ledger_sends
        WHERE enqueued_key = key_hash AND enqueued_content <> content_hash AND state <> 'refused'
    ) THEN
        RETURN false;
    END IF;

    INSERT INTO a2a_receiver.ledger_enqueued
        (source, name, ref, topic, enqueued_key, enqueued_content, enqueued_at, traceparent, request)
    VALUES (
        body ->> 'source', body ->> 'key', body ->> 'ref', body ->> 'topic', key_hash, content_hash,
        extract(epoch FROM clock_timestamp()), trace, document
    );
    PERFORM pg_notify('a2a_receiver_changes', 'enqueued ');
    RETURN true;
END
$$;
REVOKE ALL ON FUNCTION try_enqueue FROM PUBLIC;

CREATE FUNCTION enqueue(document text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF NOT a2a_receiver.try_enqueue(document, NULL) THEN
        RAISE unique_violation USING
            MESSAGE = 'a2a_receiver.enqueue: the key was used before with different content',
            HINT = 'Repeat that call exactly, or give this one a key of its own.';
    END IF;
END
$$;

-- For json and jsonb.
CREATE FUNCTION enqueue(document anyelement) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp
AS 'SELECT a2a_receiver.enqueue(CAST(document AS text))';
