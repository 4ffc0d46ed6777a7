"""Makes the tables and functions of schema.sql, and brings an older set up to date.

A migration only adds functions. So it locks no table, and running clients don't notice it.
"""

import re
from importlib.resources import files

from leasebook.journal.base import StoreError, too_new, unavailable

from .wire import BEGIN, COMMIT, NOT_ALLOWED, Statement, Wire, milliseconds

SCHEMA_VERSION = 2
# Classes of advisory locks. The other key is a book's number, or 0 for the schema.
WRITERS_LOCK, LISTENERS_LOCK = 27746, 27747

# The schema on the search path that has our tables, or else the first.
_HOME = """
    SELECT set_config('search_path', quote_ident(nspname), true)
    FROM pg_namespace WHERE nspname = ANY (current_schemas(false))
    ORDER BY NOT EXISTS (
        SELECT FROM pg_class WHERE relnamespace = pg_namespace.oid AND relname = 'leasebook_books'
    ), array_position(current_schemas(false), nspname) LIMIT 1
"""
_PRESENT = """
    SELECT name FROM pg_namespace JOIN (
        SELECT relname, relnamespace FROM pg_class
        UNION ALL SELECT proname, pronamespace FROM pg_proc
    ) AS objects (name, home) ON home = pg_namespace.oid
    WHERE nspname = current_schema() AND name LIKE 'leasebook%'
"""


def lock_timeout(wire: Wire) -> Statement:
    """Bounds the waits for locks until the transaction ends."""
    return "SELECT set_config('lock_timeout', $1, true)", milliseconds(wire.timeout)


def is_current(wire: Wire) -> bool:
    """Ask `leasebook_version()`, which must exist. A newer schema is `format_too_new`."""
    version: int = wire.run(("SELECT leasebook_version()",))[0][0]
    if version > SCHEMA_VERSION:
        raise too_new(wire.location, f"version {version} of leasebook's SQL functions")
    return version == SCHEMA_VERSION


def _definitions() -> list[tuple[str, str]]:
    """Each statement of schema.sql, after the name of what it defines."""
    script = files(__package__).joinpath("schema.sql").read_text("utf-8")
    statements = re.split(r"(?m)^(?=CREATE |ALTER )", script)[1:]
    return [(re.findall(r"leasebook_\w+", sql)[0], sql) for sql in statements]


def migrate(wire: Wire, *, tables: bool) -> None:
    """Add the functions that are missing and, if asked, the tables, in one transaction."""
    turn = "SELECT pg_advisory_xact_lock($1, 0)", WRITERS_LOCK
    wire.run(BEGIN, lock_timeout(wire), turn, (_HOME,))
    present = {name for (name,) in wire.run((_PRESENT,))}
    if "leasebook_version" in present and not is_current(wire):
        present.remove("leasebook_version")
    missing = [
        (sql,)
        for name, sql in _definitions()
        if name not in present and (tables or "TABLE" not in sql.partition(name)[0])
    ]
    try:
        wire.run(*missing, COMMIT)
    except StoreError as error:
        if error.facts.get("sqlstate") != NOT_ALLOWED:
            raise
        raise unavailable(
            wire.location,
            f"the database lacks version {SCHEMA_VERSION} of leasebook's tables and functions, and "
            "this role may not create them. Run `leasebook init` once as a role that has CREATE "
            "on the schema",
        ) from error
