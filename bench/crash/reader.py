"""Reads a journal on any store, with nothing but docs/format.md. It imports no part of leasebook.

Each function gives the commits, as lists of decoded records, and the chain hash after the last.
"""

import sqlite3
import struct
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from zlib import crc32

import msgpack

from .records import expect

_UPGRADE = 33


class _Chain:
    def __init__(self, book_id):
        self.commits, self.seq, self.link = [], 0, sha256(b"leasebook" + book_id).digest()

    def add(self, body):
        records = msgpack.unpackb(body)
        for record in records:
            self.link = sha256(self.link + record).digest()
        self.seq += len(records)
        self.commits.append([msgpack.unpackb(record, use_list=False) for record in records])


def _follows(truth, part, seq):
    expect(truth, "the journal departs from the format page:", part, "after event", seq)


def _frames(segment, capacity):
    """The first seq, short hash, body and end of each sound frame."""
    offset = 76
    while offset < capacity and segment[offset : offset + 2] == b"\xc1\xff":
        header = segment[offset + 2 : offset + 30].ljust(28, b"\0")
        checksum, length, first, _, short_hash = struct.unpack("<IIQI8s", header)
        end = offset + 30 + length
        if checksum != crc32(segment[offset + 6 : end], offset):
            return
        yield first, short_hash, segment[offset + 30 : end], end
        offset = end


def read_files(files):
    """`files` maps the name of each segment, and of the mark, to its content."""
    slots = [
        struct.unpack("<16sQ32s", slot[:56])
        for slot in (files["mark"][8:68], files["mark"][68:128])
        if crc32(slot[:56]).to_bytes(4, "little") == slot[56:]
    ]
    book_id, marked, marked_link = max(slots)
    chain, full, rules = _Chain(book_id), True, 1
    links = {0: chain.link}
    while full and (segment := files.get(f"{chain.seq + 1:020}.seg")):
        magic, version, *start, capacity, checksum = struct.unpack_from("<8sI16sQ32sII", segment)
        sound = (magic, checksum) == (b"LEASEBK\n", crc32(segment[:72])) and version in (rules, 2)
        _follows(sound and start == [book_id, chain.seq, chain.link], "the header", chain.seq)
        full = False
        for first, short_hash, body, end in _frames(segment, capacity):
            chain.add(body)
            records, full, links[chain.seq] = chain.commits[-1], end >= capacity, chain.link
            continues = (first + len(records) - 1, short_hash) == (chain.seq, chain.link[:8])
            _follows(continues, "the frame", first - 1)
            if (rules := records[-1][1]) > version:
                fenced = full and any(record[0] == _UPGRADE for record in records)
                expect(fenced, "format 1 is not fenced out: its segment goes on after", chain.seq)
    _follows(links.get(marked) == marked_link, "the mark", marked)
    later = [name for name in files if name.endswith(".seg") and int(name[:20]) > chain.seq + 1]
    _follows(not later, "a gap", chain.seq)
    return chain.commits, chain.link


def _read_rows(head, rows):
    version, book_id, *last = head[0], head[1][:16], *head[2:]
    chain = _Chain(book_id)
    for seq, body, link in rows:
        chain.add(body)
        _follows((seq, link) == (chain.seq, chain.link), "the row", seq)
    rules = chain.commits[-1][-1][1] if rows else 1
    _follows(version in (rules, 2) and last == [chain.seq, chain.link], "the head", chain.seq)
    return chain.commits, chain.link


def _read_sqlite(path):
    with closing(sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)) as database:
        database.execute("BEGIN")
        head = database.execute("SELECT format, id, seq, hash FROM leasebook_head").fetchone()
        rows = database.execute("SELECT seq, body, hash FROM leasebook_commits ORDER BY seq")
        return _read_rows(head, rows.fetchall())


def _read_postgres(url):
    import psycopg

    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query))
    name = options.pop("book")
    with psycopg.connect(parts._replace(query=urlencode(options, quote_via=quote)).geturl()) as db:
        db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        book, *head = db.execute(
            "SELECT book, format, id, seq, hash FROM leasebook_books WHERE name = %s", [name]
        ).fetchone()
        rows = db.execute(
            "SELECT seq, body, hash FROM leasebook_commits WHERE book = %s ORDER BY seq", [book]
        )
        return _read_rows(head, rows.fetchall())


def read(location):
    """The book at a directory or a URL."""
    if (location := str(location)).startswith("postgresql://"):
        return _read_postgres(location)
    if location.startswith("sqlite://"):
        return _read_sqlite("/" + location.removeprefix("sqlite://").lstrip("/"))
    paths = [Path(location, "mark"), *sorted(Path(location).glob("*.seg"))]
    return read_files({path.name: path.read_bytes() for path in paths})
