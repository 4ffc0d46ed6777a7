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

-- The book's turn is an advisory lock of class 27748, whose waiters are served in order and which a
-- reader can share without writing anything.
--
-- A commit may follow others that its writer has not seen. So the id in the head row has two
-- numbers of 8 bytes after it: the last event that must have been seen, and the last commit's time.

CREATE FUNCTION leasebook_append_v2(
    the_book integer, the_name text, turn integer, previous bytea, earliest bigint, latest bigint,
    wait text, new_format integer, decided bigint, new_seq bigint, new_hash bytea, new_body bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unused text := set_config('lock_timeout', wait, true) || leasebook_durable()
        || pg_advisory_xact_lock(27748, turn);
BEGIN
    UPDATE leasebook_books SET seq = new_seq, format = new_format, hash = new_hash,
        id = CASE WHEN decided < 0 OR length(id) < 32
            THEN substr(id, 1, 16) || int8send(new_seq) ELSE substr(id, 1, 24) END
        || int8send(greatest(decided, 0))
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

-- Makes the end of this transaction wait until all earlier commits are durable.
CREATE FUNCTION leasebook_flush_v2() RETURNS text LANGUAGE sql AS $$
    SELECT concat(leasebook_durable(), pg_logical_emit_message(true, 'leasebook', ''::text))
$$;

-- Appends one record after whatever has come since event `after`, unless any of that has the bytes
-- `unless`. The record is `opening`, the server's time plus `skew`, and `closing`. The answer is the
-- new hash and a msgpack array of the bodies after `after`, or null. It commits without waiting for
-- the disk, so that the next writer need not either, and then waits in a second transaction.
CREATE PROCEDURE leasebook_pass_v2(
    the_book integer, the_name text, turn integer, known_format integer, after bigint,
    previous bytea, earliest bigint, latest bigint, wait text, unless bytea, skew bigint,
    body_header bytea, opening bytea, closing bytea, INOUT answer bytea
) LANGUAGE plpgsql AS $$
DECLARE
    unused text := set_config('lock_timeout', wait, true)
        || set_config('synchronous_commit', 'off', true) || pg_advisory_xact_lock(27748, turn);
    stamp bigint := leasebook_now();
    record bytea := opening || int8send(stamp + skew) || closing;
    head bigint := -1;
    missed integer := 0;
    link bytea;
    bodies bytea := '';
    found_seq bigint; found_body bytea; found_hash bytea;
BEGIN
    FOR found_seq, found_body, found_hash IN SELECT seq, body, hash FROM leasebook_commits
        WHERE book = the_book AND seq >= after ORDER BY seq LIMIT 512
    LOOP
        IF head >= 0 THEN
            bodies := bodies || found_body;
            missed := missed + 1;
        END IF;
        IF (head < 0 AND found_hash <> previous) OR length(bodies) > 262144 THEN
            RETURN;
        END IF;
        head := found_seq;
    END LOOP;
    IF stamp < earliest OR stamp >= latest OR position(unless IN bodies) > 0 THEN
        RETURN;
    END IF;
    link := sha256(found_hash || record);
    UPDATE leasebook_books SET seq = head + 1, hash = link, id = substr(id, 1, 24) || int8send(stamp)
    WHERE book = the_book AND name = the_name AND format = known_format AND hash = found_hash
        AND length(id) = 32
        AND substr(id, 17, 8) <= int8send(after) AND substr(id, 25) <= int8send(stamp);
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO leasebook_commits VALUES (the_book, head + 1, body_header || record, link);
    IF NOT pg_try_advisory_xact_lock(27747, the_book) THEN
        unused := pg_notify('leasebook_' || the_book, '');
    END IF;
    COMMIT;
    unused := leasebook_flush_v2();
    answer := link || decode('dc', 'hex') || int2send((missed + 1)::smallint)
        || bodies || body_header || record;
END $$;

CREATE FUNCTION leasebook_turn_v2(
    the_book integer, the_name text, the_id bytea, turn integer, known_format integer,
    after bigint, most integer, most_bytes integer, wait text, patience text
) RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
DECLARE
    head bigint;
    unused text := set_config('lock_timeout', wait, true)
        || set_config('idle_in_transaction_session_timeout', patience, true) || leasebook_durable()
        || pg_advisory_xact_lock(27748, turn);
BEGIN
    SELECT seq, hash INTO head, row_hash FROM leasebook_books
    WHERE book = the_book AND name = the_name AND substr(id, 1, 16) = the_id
        AND format <= known_format FOR UPDATE;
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

-- Whether a caller that has nothing to append may answer from what it knows. A commit that is under
-- way may be of an earlier time, and a stricter isolation would not show one that has just ended.
CREATE FUNCTION leasebook_unchanged_v2(
    the_book integer, the_name text, turn integer, head bytea, earliest bigint, latest bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared(27748, turn) THEN
        RETURN false;
    END IF;
    PERFORM FROM leasebook_books WHERE book = the_book AND name = the_name AND hash = head;
    RETURN FOUND AND leasebook_now() BETWEEN earliest AND latest AND NOT pg_is_in_recovery()
        AND current_setting('transaction_isolation') = 'read committed';
END $$;

-- The last commit that ends at or before `after`, without its body, and then those that follow.
CREATE FUNCTION leasebook_span_v2(
    the_book integer, the_name text, the_id bytea, after bigint, most integer, most_bytes integer
) RETURNS TABLE (row_seq bigint, row_body bytea, row_hash bytea) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM leasebook_books
    WHERE book = the_book AND name = the_name AND substr(id, 1, 16) = the_id;
    IF FOUND THEN
        SELECT seq, hash INTO row_seq, row_hash FROM leasebook_commits
        WHERE book = the_book AND seq <= after ORDER BY seq DESC LIMIT 1;
        RETURN NEXT;
        RETURN QUERY SELECT * FROM leasebook_rows(the_book, after, most, most_bytes);
    END IF;
END $$;

-- The one function that each version replaces.
CREATE OR REPLACE FUNCTION leasebook_version() RETURNS integer LANGUAGE sql AS 'SELECT 2';
