CREATE TABLE leasebook_books (
    book integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    format integer NOT NULL,
    id bytea NOT NULL,
    seq bigint NOT NULL,
    hash bytea NOT NULL
) WITH (fillfactor = 10);

CREATE TABLE leasebook_events (
    book integer NOT NULL,
    seq bigint NOT NULL,
    record bytea NOT NULL,
    hash bytea NOT NULL,
    PRIMARY KEY (book, seq)
);

CREATE TABLE leasebook_blobs (
    book integer NOT NULL,
    name text NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (book, name)
);
-- Uncompressed, so that reading a slice fetches only that slice.
ALTER TABLE leasebook_blobs ALTER content SET STORAGE EXTERNAL;

CREATE FUNCTION leasebook_now() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- For the current transaction only, so that it holds behind a pooler too. The two settings that
-- are left alone are at least as durable as "on".
CREATE FUNCTION leasebook_durable() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') NOT IN ('on', 'remote_apply')
        THEN set_config('synchronous_commit', 'on', true) END
$$;

-- Appends only if the head is the one that the caller decided on, and its idea of the server's
-- time was not ahead nor too far behind. `records` and `hashes` are each laid end to end.
CREATE FUNCTION leasebook_append(
    the_book integer, previous bytea, earliest bigint, latest bigint, wait text,
    records bytea, ends integer[], hashes bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    count integer := cardinality(ends) - 1;
    head bigint;
    unused text := set_config('lock_timeout', wait, true) || leasebook_durable();
BEGIN
    UPDATE leasebook_books SET seq = seq + count, hash = substr(hashes, 32 * count - 31)
    WHERE book = the_book AND hash = previous AND leasebook_now() BETWEEN earliest AND latest
    RETURNING seq - count INTO head;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF count = 1 THEN
        INSERT INTO leasebook_events VALUES (the_book, head + 1, records, hashes);
    ELSE
        INSERT INTO leasebook_events
        SELECT the_book, head + i, substr(records, ends[i] + 1, ends[i + 1] - ends[i]),
            substr(hashes, 32 * i - 31, 32)
        FROM generate_series(1, count) AS i;
    END IF;
    unused := pg_notify('leasebook_' || the_book, '');
    RETURN true;
END $$;

-- Up to `most` events, and none that starts beyond `most_bytes`.
CREATE FUNCTION leasebook_rows(the_book integer, after bigint, most integer, most_bytes integer)
RETURNS TABLE (row_seq bigint, row_record bytea, row_hash bytea) LANGUAGE plpgsql AS $$
BEGIN
    FOR row_seq, row_record, row_hash IN
        SELECT seq, record, hash FROM leasebook_events
        WHERE book = the_book AND seq > after ORDER BY seq LIMIT most
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - length(row_record);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- Takes the book's turn until the transaction ends, and returns the head, then the time, then the
-- events that the caller lacks. Locking the row is a write, so the commit waits until all that
-- was read is durable, on a synchronous standby too. A client that stalls is thrown out.
CREATE FUNCTION leasebook_turn(
    the_book integer, after bigint, most integer, most_bytes integer, wait text, patience text
) RETURNS TABLE (row_seq bigint, row_record bytea, row_hash bytea) LANGUAGE plpgsql AS $$
DECLARE
    head bigint;
    unused text := set_config('lock_timeout', wait, true)
        || set_config('idle_in_transaction_session_timeout', patience, true) || leasebook_durable();
BEGIN
    SELECT seq, hash INTO head, row_hash FROM leasebook_books WHERE book = the_book FOR UPDATE;
    IF FOUND THEN
        row_seq := head;
        RETURN NEXT;
        row_seq := leasebook_now();
        RETURN NEXT;
        IF head > after THEN
            RETURN QUERY SELECT * FROM leasebook_rows(the_book, after, most, most_bytes);
        END IF;
    END IF;
END $$;
