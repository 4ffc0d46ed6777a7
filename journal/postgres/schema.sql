-- Each statement runs only if the table or function that it names is missing. A function never
-- changes once it is released, because running clients call it: a new version gets a new name.

-- Version 1. Its functions stay, so that its clients can share a database with newer ones.

CREATE TABLE leasebook_books (
    book integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    format integer NOT NULL,
    id bytea NOT NULL,
    seq bigint NOT NULL,
    hash bytea NOT NULL
) WITH (fillfactor = 10);

CREATE TABLE leasebook_commits (
    book integer NOT NULL,
    seq bigint NOT NULL,
    body bytea NOT NULL,
    hash bytea NOT NULL,
    PRIMARY KEY (book, seq)
);

CREATE TABLE leasebook_blobs (
    book integer NOT NULL,
    name text NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (book, name)
);
-- Uncompressed: it is quicker to write, and reading a slice fetches only that slice.
ALTER TABLE leasebook_commits ALTER body SET STORAGE EXTERNAL;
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

-- Appends only if the head is the one that the caller decided on, and the server's time is within
-- the window that the caller took it to be in.
CREATE FUNCTION leasebook_append(
    the_book integer, previous bytea, earliest bigint, latest bigint, wait text,
    new_seq bigint, new_hash bytea, new_body bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unused text := set_config('lock_timeout', wait, true) || leasebook_durable();
BEGIN
    UPDATE leasebook_books SET seq = new_seq, hash = new_hash
    WHERE book = the_book AND hash = previous AND leasebook_now() BETWEEN earliest AND latest;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO leasebook_commits VALUES (the_book, new_seq, new_body, new_hash);
    -- Commits that notify take turns across the whole server, so none does unless a listener
    -- shares this lock.
    IF NOT pg_try_advisory_xact_lock(27747, the_book) THEN
        unused := pg_notify('leasebook_' || the_book, '');
    END IF;
    RETURN true;
END $$;

-- Up to `most` commits, and none that starts beyond `most_bytes`.
CREATE FUNCTION leasebook_rows(the_book integer, after bigint, most integer, most_bytes integer)
RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
BEGIN
    FOR row_seq, row_body, row_hash IN
        SELECT seq, body, hash FROM leasebook_commits
        WHERE book = the_book AND seq > after ORDER BY seq LIMIT most
    LOOP
        RETURN NEXT;
        most_bytes := most_bytes - length(row_body);
        EXIT WHEN most_bytes <= 0;
    END LOOP;
END $$;

-- Takes the book's turn until the transaction ends, and returns the head, then the time, then the
-- commits that the caller lacks. Locking the row is a write, so the commit waits until all that
-- was read is durable, on a synchronous standby too. A client that stalls is thrown out.
CREATE FUNCTION leasebook_turn(
    the_book integer, after bigint, most integer, most_bytes integer, wait text, patience text
) RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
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

-- Version 2. A number can be used again after a table was dropped, so a book is also known by its
-- name, and by its id or a hash that follows from it. A client writes only to a format that it
-- knows, and raises the book to its own.

CREATE FUNCTION leasebook_append_v2(
    the_book integer, the_name text, previous bytea, earliest bigint, latest bigint, wait text,
    new_format integer, new_seq bigint, new_hash bytea, new_body bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unused text := set_config('lock_timeout', wait, true) || leasebook_durable();
BEGIN
    UPDATE leasebook_books SET seq = new_seq, hash = new_hash, format = new_format
    WHERE book = the_book AND name = the_name AND format <= new_format
        AND hash = previous AND leasebook_now() BETWEEN earliest AND latest;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- The condition is not tested again after a wait for someone who only locked the row.
    IF leasebook_now() > latest THEN
        RAISE serialization_failure USING MESSAGE = 'the commit waited, and is decided again';
    END IF;
    INSERT INTO leasebook_commits VALUES (the_book, new_seq, new_body, new_hash);
    IF NOT pg_try_advisory_xact_lock(27747, the_book) THEN
        unused := pg_notify('leasebook_' || the_book, '');
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION leasebook_turn_v2(
    the_book integer, the_name text, the_id bytea, known_format integer,
    after bigint, most integer, most_bytes integer, wait text, patience text
) RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
DECLARE
    head bigint;
    unused text := set_config('lock_timeout', wait, true)
        || set_config('idle_in_transaction_session_timeout', patience, true) || leasebook_durable();
BEGIN
    SELECT seq, hash INTO head, row_hash FROM leasebook_books
    WHERE book = the_book AND name = the_name AND id = the_id AND format <= known_format FOR UPDATE;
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

-- Whether a caller that has nothing to append may answer from what it knows.
CREATE FUNCTION leasebook_unchanged_v2(
    the_book integer, the_name text, head bytea, earliest bigint, latest bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM leasebook_books WHERE book = the_book AND name = the_name AND hash = head;
    RETURN FOUND AND leasebook_now() BETWEEN earliest AND latest AND NOT pg_is_in_recovery();
END $$;

-- The last commit that ends at or before `after`, without its body, and then those that follow.
CREATE FUNCTION leasebook_span_v2(
    the_book integer, the_name text, the_id bytea, after bigint, most integer, most_bytes integer
) RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM leasebook_books WHERE book = the_book AND name = the_name AND id = the_id;
    IF FOUND THEN
        SELECT seq, hash INTO row_seq, row_hash FROM leasebook_commits
        WHERE book = the_book AND seq <= after ORDER BY seq DESC LIMIT 1;
        RETURN NEXT;
        RETURN QUERY SELECT * FROM leasebook_rows(the_book, after, most, most_bytes);
    END IF;
END $$;

-- The one function that each version replaces.
CREATE OR REPLACE FUNCTION leasebook_version() RETURNS integer LANGUAGE sql AS 'SELECT 2';
