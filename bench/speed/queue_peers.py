"""Work queues. Each makes a job durable before it answers, and runs jobs that do nothing."""

import leasebook

from .peers import fresh_key


def requests(count, receiver="workers", **terms):
    return [
        leasebook.Request(sender="lead", receiver=receiver, key=fresh_key(), brief="Do", **terms)
        for _ in range(count)
    ]


class Leasebook:
    def __init__(self, where):
        self.book = leasebook.open(where, create=True)
        self.book.submit([leasebook.Register("lead"), leasebook.Register("workers")])

    def catch_up(self):
        """Reading what the workers have done since is no part of enqueueing."""
        return self.book.head

    def enqueue(self, count):
        for start in range(0, count, 500):
            self.book.submit(requests(min(count - start, 500)))

    def work(self):
        done = 0
        for job in self.book.serve("workers", idle=0):
            with job:
                job.report()
                done += 1
        return done


class Huey:
    """One commit for a job, at its start, so a worker that is killed loses that job."""

    def __init__(self, where):
        from huey import SqliteHuey

        self.huey = SqliteHuey(filename=where, fsync=True, timeout=60)
        self.task = self.huey.task(name="nothing")(lambda: None)

    def enqueue(self, count):
        for _ in range(count):
            self.task()

    def work(self):
        done = 0
        while task := self.huey.dequeue():
            self.huey.execute(task)
            done += 1
        return done


class SkipLocked:
    _TAKE = (
        "UPDATE jobs SET state = 'running', until = now() + interval '30 s' WHERE id = (SELECT id "
        "FROM jobs WHERE state = 'ready' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING id"
    )

    def __init__(self, url):
        import psycopg

        self.run = psycopg.connect(url, autocommit=True, prepare_threshold=0).cursor().execute
        self.run(
            "CREATE TABLE IF NOT EXISTS jobs (id serial PRIMARY KEY, state text, "
            "until timestamptz, result text); "
            "CREATE INDEX IF NOT EXISTS ready ON jobs (id) WHERE state = 'ready'",
            prepare=False,
        )

    def enqueue(self, count):
        self.run("INSERT INTO jobs (state) SELECT 'ready' FROM generate_series(1, %s)", [count])
        self.run("VACUUM ANALYZE jobs", prepare=False)

    def work(self):
        done = 0
        while found := self.run(self._TAKE).fetchone():
            self.run("UPDATE jobs SET state = 'done', result = '' WHERE id = %s", found)
            done += 1
        return done


class Procrastinate:
    def __init__(self, url):
        import logging

        import procrastinate
        import psycopg

        logging.getLogger("procrastinate").setLevel(logging.ERROR)
        connector = procrastinate.PsycopgConnector(conninfo=url, min_size=1)
        self.app, self.done = procrastinate.App(connector=connector), 0

        async def nothing():
            self.done += 1

        self.task = self.app.task(name="nothing")(nothing)
        with psycopg.connect(url, autocommit=True) as connection:
            if not connection.execute("SELECT to_regclass('procrastinate_jobs')").fetchone()[0]:
                connection.execute(self.app.schema_manager.get_schema())

    def enqueue(self, count):
        with self.app.open():
            self.task.batch_defer(*[{}] * count)

    def work(self):
        self.done = 0
        self.app.run_worker(wait=False, listen_notify=False, install_signal_handlers=False)
        return self.done
