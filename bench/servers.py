"""Throwaway servers on loopback, for the benches and the tests."""

import glob
import os
import random
import selectors
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path


class Missing(Exception):
    """A program that is not installed."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(ready, what, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := ready()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
    return found


def process_state(pid):
    """As `ps` shows it: T for stopped, Z for ended and not yet collected."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _unprivileged():
    """PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    process = None

    def __init__(self, parent=None):
        self.port, self.user = free_port(), _unprivileged()
        self.home = Path(tempfile.mkdtemp(prefix="leasebook-server-", dir=parent))
        if self.user:
            os.chown(self.home, self.user["user"], self.user["group"])

    def spawn(self, *command):
        with open(self.home / "log", "ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.home, **self.user
            )

    def stop(self, how=signal.SIGTERM):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.home, ignore_errors=True)


class Postgres(Server):
    def __init__(self, *settings, standby_of=None, parent=None):
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        if os.name == "nt" or not (initdb := debian[-1] if debian else shutil.which("initdb")):
            raise Missing("PostgreSQL's initdb was not found")
        super().__init__(parent)
        self.bin, self.settings = Path(initdb).resolve().parent, list(settings)
        self.data = self.home / "data"
        if standby_of:
            self.tool("pg_basebackup", "-d", standby_of.url, "-D", self.data, "-R", "-c", "fast")
        else:
            self.tool("initdb", "-U", "bench", "-A", "trust", "-E", "UTF8", "-N", "--locale=C")
        self.start()

    @property
    def url(self):
        return f"postgresql://bench@127.0.0.1:{self.port}/postgres"

    def tool(self, name, *arguments):
        environment = os.environ | {"PGDATA": str(self.data)}
        command = [self.bin / name, *arguments]
        subprocess.run(
            command, check=True, capture_output=True, cwd=self.home, env=environment, **self.user
        )

    def sql(self, statement, values=None):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def start(self):
        import psycopg

        fixed = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]

        def answering():
            if self.process is None or self.process.poll() is not None:
                settings = (f"-c{setting}" for setting in (*fixed, *self.settings))
                self.spawn(self.bin / "postgres", "-D", self.data, *settings)
            with suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")

        until(answering, f"PostgreSQL (see {self.home}/log)")

    def stop(self, how=signal.SIGINT):
        super().stop(how)

    def kill(self):
        """SIGKILL for the server and each of its backends. Returns once their sockets are shut."""
        pid = self.process.pid
        self.process.send_signal(signal.SIGSTOP)
        until(lambda: process_state(pid) == "T", "the server to stand still")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        for child in children:
            os.kill(int(child), signal.SIGKILL)
        until(lambda: {*map(process_state, children)} <= {"Z"}, "the backends to end")
        self.stop(signal.SIGKILL)

    def restart_as_standby(self):
        """Stop cleanly, so that a standby has everything, and come back read-only."""
        self.stop()
        (self.data / "standby.signal").touch()
        self.start()

    def synchronous_standby(self):
        standby = Postgres(standby_of=self)
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        synced = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        until(lambda: self.sql(synced), "the standby")
        return standby


class PgBouncer(Server):
    def __init__(self, postgres):
        if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
            raise Missing("pgbouncer was not found")
        super().__init__()
        (self.home / "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=bench\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nauth_type = any\n"
            "unix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        self.spawn(program, "ini")
        until(lambda: _listening(self.port), "PgBouncer")


class Redis(Server):
    def __init__(self, parent=None):
        if not (program := shutil.which("redis-server")):
            raise Missing("redis-server was not found")
        super().__init__(parent)
        durable = ("--appendonly", "yes", "--appendfsync", "always", "--save", "")
        self.spawn(program, "--bind", "127.0.0.1", "--port", str(self.port), *durable)
        until(lambda: _listening(self.port), "Redis")


class Proxy:
    """Forwards loopback connections to a port, and cuts them on request or at random."""

    def __init__(self, target, cut_chance=0.0, seed=0):
        self.target, self.cut_chance, self.cuts = target, cut_chance, 0
        self.cut_reply_to = None  # the answer to a request that holds these bytes is dropped, once
        self._random = random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"postgresql://bench@127.0.0.1:{self.port}/postgres"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._forward, args=[client], daemon=True).start()

    def _forward(self, client):
        import select

        doomed = False
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.target)) as server,
        ):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (content := source.recv(1 << 16)):
                    return
                if (doomed and source is server) or self._random.random() < self.cut_chance:
                    self.cuts += 1
                    return
                if source is client and self.cut_reply_to and self.cut_reply_to in content:
                    doomed, self.cut_reply_to = True, None
                (server if source is client else client).sendall(content)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def delay(pipe, target, seconds):
    """Forwards loopback connections to a port, each request that much later. Sends its own port."""
    import asyncio

    class Half(asyncio.Protocol):
        def __init__(self, other=None):
            self.other = other

        def connection_made(self, transport):
            self.transport = transport
            if not self.other:
                transport.pause_reading()
                self.connecting = loop.create_task(self.connect())

        async def connect(self):
            _, self.other = await loop.create_connection(lambda: Half(self), "127.0.0.1", target)
            self.data_received = partial(loop.call_later, seconds, self.other.transport.write)
            self.transport.resume_reading()

        def data_received(self, content):
            self.other.transport.write(content)

        def connection_lost(self, error):
            self.other.transport.close()

    # Unlike the default, `select` keeps time more finely than in milliseconds.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    server = loop.run_until_complete(loop.create_server(Half, "127.0.0.1", 0))
    pipe.send(server.sockets[0].getsockname()[1])
    loop.add_reader(pipe.fileno(), loop.stop)
    loop.run_forever()
