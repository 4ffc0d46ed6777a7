import os
import signal
from itertools import count

import pytest
from hypothesis import HealthCheck, settings

import leasebook
from bench.servers import Missing, Postgres

from .support import START, WINDOWS, Cli, missing

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Hundreds of processes are started, and each would otherwise compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.pop("PYTHONUNBUFFERED", None)  # it would hide a missing flush
os.environ.pop("LEASEBOOK", None)
os.environ.pop("LEASEBOOK_AGENT", None)
# A background job and `nohup` ignore these, and so would every process that a test signals.
if not WINDOWS:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

STORES = ["files", "sqlite"] + ["postgres"] * (not WINDOWS)
_numbers = count()


def pytest_itemcollected(item):
    if "postgres" in item.nodeid or {"postgres", "server"} & {*item.fixturenames}:
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def postgres():
    try:
        with Postgres() as server:
            yield server
    except Missing as what:
        missing(what)


@pytest.fixture
def place(request, tmp_path):
    """Makes a location, where there is no book yet, in a store of the given kind."""

    def make(store):
        name = f"book{next(_numbers)}"
        if store != "postgres":
            path = tmp_path / name
            return str(path) if store == "files" else "sqlite:///" + str(path).lstrip("/")
        server = request.getfixturevalue("postgres")
        server.sql(f"CREATE SCHEMA {name}")
        return f"{server.url}?options=-csearch_path%3D{name}&book={name}"

    return make


@pytest.fixture(params=STORES)
def store(request):
    return request.param


@pytest.fixture
def location(store, place):
    leasebook.open(made := place(store), create=True).close()
    return made


@pytest.fixture
def directory(place):
    leasebook.open(made := place("files"), create=True).close()
    return made


class Clock:
    def __init__(self, on_change=lambda now: None):
        self.now, self._on_change = START, on_change
        on_change(self.now)

    def __call__(self):
        return self.now

    def step(self, seconds):
        self.now += seconds
        self._on_change(self.now)


@pytest.fixture
def clock(request, store, location):
    if store != "postgres":
        return Clock()
    server, schema = request.getfixturevalue("postgres"), location.split("%3D")[1].split("&")[0]
    define = f"CREATE OR REPLACE FUNCTION {schema}.leasebook_now() RETURNS bigint LANGUAGE sql AS"
    return Clock(lambda now: server.sql(f"{define} 'SELECT {round(now * 1e6)}'"))


@pytest.fixture
def book(location, clock):
    """On each store, with a clock that the test moves."""
    with leasebook.open(location, clock=clock, hosts={}) as opened:
        yield opened


@pytest.fixture
def live(directory):
    """On files, with the real clock."""
    with leasebook.open(directory, hosts={}) as opened:
        yield opened


@pytest.fixture
def cli(directory, tmp_path):
    return Cli(directory, cwd=tmp_path)
