"""leasebook and its alternatives. Each does a compare-and-set and stores a receipt, durably.

A peer is made from where it keeps its data, so that each process can make its own.
"""

import os
import sqlite3
import sys
import time
import uuid

import leasebook

OWNER, KEY, TTL = "worker-1", "8c1f0f6e5b0d4c0f9a53b1d2e7a4c699", 3600
PROGRAM = os.path.join(os.path.dirname(sys.executable), "leasebook")


class Conflict(Exception):
    pass


def fresh_key():
    return os.urandom(16).hex()


class Floor:
    """No logic at all: one write into preallocated space, and its sync."""

    def __init__(self, where):
        self.fd, self.offset = os.open(where, os.O_RDWR | os.O_CREAT), 0
        os.write(self.fd, bytes(1 << 20))
        os.fsync(self.fd)

    def acquire(self, task):
        pass

    def renew(self, task, version):
        self.offset = (self.offset + 110) % (1000 << 10)
        os.pwrite(self.fd, b"x" * 110, self.offset)
        getattr(os, "fdatasync", os.fsync)(self.fd)
        return version + 1


class Leasebook:
    def __init__(self, where):
        self.book = leasebook.open(where, create=True)
        self.book.register("a")
        self.book.register("b")

    def acquire(self, task, key=KEY):
        return self.book.acquire(task, owner=OWNER, key=key, ttl=TTL).lease.version

    def renew(self, task, version):
        return self.book.renew(task, owner=OWNER, key=KEY, expected_version=version).lease.version

    def renew_many(self, versions):
        intents = [
            leasebook.Renew(task, owner=OWNER, key=KEY, expected_version=version)
            for task, version in versions.items()
        ]
        return [reply.lease.version for reply in self.book.submit(intents)]

    def finish(self, task, key, version):
        self.book.release(task, owner=OWNER, key=key, expected_version=version, done=True)

    def handoff(self, key):
        book = self.book
        id = book.request(sender="a", receiver="b", key=key, brief="Review this change").handoff.id
        book.adopt(id, agent="b", key=key)
        book.report(id, agent="b", key=key, text="It is good")
        return book.consume(id, agent="a", key=key).handoff.result.text


class Sqlite:
    """Tries the change first, so that the receipts are read only after a conflict."""

    def __init__(self, where):
        self.db = sqlite3.connect(where, isolation_level=None, timeout=60)
        self.db.executescript("""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
            CREATE TABLE IF NOT EXISTS leases (task TEXT PRIMARY KEY, owner, key, generation,
                version, status, expires) WITHOUT ROWID;
            CREATE TABLE IF NOT EXISTS receipts (subject, op, key, expected, result, at,
                PRIMARY KEY (subject, op, key, expected)) WITHOUT ROWID;
            CREATE TABLE IF NOT EXISTS handoffs (seq INTEGER PRIMARY KEY, id UNIQUE, sender,
                receiver, state, brief, result);
            CREATE INDEX IF NOT EXISTS inbox ON handoffs (receiver, state);
            CREATE INDEX IF NOT EXISTS outbox ON handoffs (sender, state);
        """)
        self.run = self.db.cursor().execute

    def _change(self, sql, values, *receipt):
        if not self.run(sql, values).rowcount:
            raise Conflict
        self.run("INSERT INTO receipts VALUES (?, ?, ?, ?, ?, ?)", receipt)

    def _commit(self, *change):
        self.run("BEGIN IMMEDIATE")
        self._change(*change)
        self.run("COMMIT")

    def acquire(self, task, key=KEY):
        now = time.time()
        self._commit(
            "INSERT INTO leases VALUES (?1, ?2, ?3, 1, 1, 'active', ?4) ON CONFLICT DO UPDATE SET "
            "owner = ?2, key = ?3, generation = generation + 1, version = version + 1, "
            "status = 'active', expires = ?4 "
            "WHERE status = 'released' OR (status = 'active' AND expires <= ?5)",
            (task, OWNER, key, now + TTL, now),
            *(task, "acquire", key, 0, 1, now),
        )
        return 1

    def _renew(self, task, version):
        now = time.time()
        self._change(
            "UPDATE leases SET version = version + 1, expires = ? WHERE task = ? AND owner = ? "
            "AND key = ? AND version = ? AND status = 'active' AND expires > ?",
            (now + TTL, task, OWNER, KEY, version, now),
            *(task, "renew", KEY, version, version + 1, now),
        )
        return version + 1

    def renew(self, task, version):
        self.run("BEGIN IMMEDIATE")
        version = self._renew(task, version)
        self.run("COMMIT")
        return version

    def renew_many(self, versions):
        self.run("BEGIN IMMEDIATE")
        renewed = [self._renew(task, version) for task, version in versions.items()]
        self.run("COMMIT")
        return renewed

    def finish(self, task, key, version):
        self._commit(
            "UPDATE leases SET status = 'done' WHERE task = ? AND owner = ? AND key = ? "
            "AND version = ? AND status = 'active'",
            (task, OWNER, key, version),
            *(task, "release", key, version, version, time.time()),
        )

    def handoff(self, key):
        id = f"a/{key}"
        insert = "INSERT INTO handoffs VALUES (NULL, ?, 'a', 'b', 'requested', ?, NULL)"
        self._commit(insert, (id, "Review this change"), id, "request", key, 0, "", time.time())
        for before, after, result in (
            ("requested", "adopted", None),
            ("adopted", "reported", "It is good"),
            ("reported", "consumed", None),
        ):
            self._commit(
                "UPDATE handoffs SET state = ?, result = coalesce(?, result) "
                "WHERE id = ? AND state = ?",
                (after, result, id, before),
                *(id, after, key, 0, after, time.time()),
            )
        return self.run("SELECT result FROM handoffs WHERE id = ?", (id,)).fetchone()[0]


RENEW_LUA = """
local lease = redis.call('HMGET', KEYS[1], 'owner', 'key', 'version', 'expires')
local now = tonumber(redis.call('TIME')[1])
if lease[1] ~= ARGV[1] or lease[2] ~= ARGV[2] or lease[3] ~= ARGV[3] or tonumber(lease[4]) <= now
then return redis.call('GET', KEYS[2]) end
local version = ARGV[3] + 1
redis.call('HSET', KEYS[1], 'version', version, 'expires', now + ARGV[4])
redis.call('SET', KEYS[2], version .. ' ' .. now)
return version
"""


def redis_call(sha, task, version):
    return sha, 2, task, f"{task}/renew/{KEY}/{version}", OWNER, KEY, version, TTL


class Redis:
    def __init__(self, port):
        import redis

        self.client = redis.Redis("127.0.0.1", port)
        self.sha = self.client.script_load(RENEW_LUA)

    def acquire(self, task):
        lease = {"owner": OWNER, "key": KEY, "version": 1, "expires": int(time.time()) + TTL}
        self.client.hset(task, mapping=lease)

    def renew(self, task, version):
        return self.client.evalsha(*redis_call(self.sha, task, version))

    def renew_many(self, versions):
        pipeline = self.client.pipeline(transaction=False)
        for task, version in versions.items():
            pipeline.evalsha(*redis_call(self.sha, task, version))
        return pipeline.execute()


class Postgres:
    _RECEIPT = (
        "INSERT INTO receipts SELECT task, key, version - 1, now() FROM renewed "
        "RETURNING task, expected + 1"
    )
    _SET = "SET version = version + 1, expires = now() + interval '1 hour'"
    _HELD = "owner = %s AND key = %s AND expires > now() RETURNING leases.task, key, version"

    _RENEW = (
        f"WITH renewed AS (UPDATE leases {_SET} WHERE task = %s AND version = %s AND {_HELD}) "
        + _RECEIPT
    )

    def __init__(self, url):
        import psycopg

        self.cursor = psycopg.connect(url, autocommit=True, prepare_threshold=0).cursor()
        self.cursor.execute(
            "CREATE TABLE IF NOT EXISTS leases (task text PRIMARY KEY, owner text, key text, "
            "version bigint, expires timestamptz) WITH (fillfactor = 50); "
            "CREATE TABLE IF NOT EXISTS receipts (task text, key text, expected bigint, "
            "at timestamptz, PRIMARY KEY (task, key, expected))",
            prepare=False,
        )

    def acquire(self, task):
        sql = "INSERT INTO leases VALUES (%s, %s, %s, 1, now() + interval '1 hour')"
        self.cursor.execute(sql, (task, OWNER, KEY))

    def renew(self, task, version):
        return self.cursor.execute(self._RENEW, (task, version, OWNER, KEY)).fetchone()[1]

    def renew_many(self, versions):
        renewed = self.cursor.execute(
            f"WITH renewed AS (UPDATE leases {self._SET} "
            "FROM unnest(%s::text[], %s::bigint[]) AS asked (task, expected) "
            f"WHERE leases.task = asked.task AND version = expected AND {self._HELD}) "
            f"{self._RECEIPT}",
            (list(versions), list(versions.values()), OWNER, KEY),
        ).fetchall()
        return list(map(dict(renewed).get, versions))


class Eventsourcing:
    """Aggregates stay in memory between calls, and the stored event is the receipt."""

    def __init__(self, where):
        from eventsourcing.application import Application

        from .aggregates import Lease

        self.lease, self.leases = Lease, {}
        self.app = Application(
            env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": where}
        )

    def acquire(self, task):
        self.leases[task] = self.lease(task, OWNER, KEY, time.time() + TTL)
        self.app.save(self.leases[task])

    def _renewed(self, task, version):
        lease, now = self.leases[task], time.time()
        if (lease.owner, lease.key, lease.version) != (OWNER, KEY, version) or lease.expires <= now:
            raise Conflict
        lease.renew(now + TTL)
        return lease

    def renew(self, task, version):
        self.app.save(self._renewed(task, version))
        return version + 1

    def renew_many(self, versions):
        self.app.save(*(self._renewed(task, version) for task, version in versions.items()))
        return [version + 1 for version in versions.values()]

    def replay(self):
        return sum(self.app.repository.get(lease.id).version for lease in self.leases.values())


def task_names(count):
    return [f"task-{uuid.uuid4().hex[:8]}" for _ in range(count)]
