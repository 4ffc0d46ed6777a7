"""Reads a journal on any store, with nothing but docs/format.md. It imports no part of leasebook.

Each function gives the commits, as lists of decoded records, and the chain hash after the last. A
book that was archived needs the archive's `pieces`: the content of each, by name.
"""

import sqlite3
import struct
from compression import zstd
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from zlib import crc32

import msgpack

from .records import Fold, expect, parse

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


def read_archive(pieces, until):
    """The chain as far as that event. An archive doesn't say where commits ended."""
    chain = None
    for name in sorted(pieces):
        version, book_id, seq, link, last, records = msgpack.unpackb(zstd.decompress(pieces[name]))
        chain = chain or _Chain(book_id)
        named = name == f"{seq + 1:020}-{seq + len(records):020}.zst"
        _follows(version == 2 and named, "the piece", seq)
        if seq <= chain.seq < until:
            _follows(seq < chain.seq or link == chain.link, "the piece's first hash", seq)
            wanted = records[chain.seq - seq : until - seq]
            chain.add(msgpack.packb(wanted))
            _follows(chain.seq != seq + len(records) or chain.link == last, "its last hash", seq)
    expect(chain and chain.seq == until, "the archive lacks events up to", until)
    chain.commits = [[record for commit in chain.commits for record in commit]]
    return chain


def _check_snapshot(content, commits):
    """It must be what the events up to its cut fold to, and one of the later must vouch for it."""
    magic, checksum, event, size = struct.unpack_from("<8sIQI", content + bytes(24))
    _follows((magic, checksum) == (b"LEASESN\n", crc32(content[12 : 24 + size])), "a snapshot", 0)
    rules, cut, link, where, totals, chunks = msgpack.unpackb(content[24 : 24 + size])
    digest = sha256(msgpack.packb([rules, totals, [chunk[:2] for chunk in chunks]])).hexdigest()
    records = [record for commit in commits for record in commit]
    _follows(records[event - 1][5] == (cut, link.hex(), digest, where), "its event", cut)
    offset, rows = 24 + size, set()
    for first, chunk_hash, size in chunks:
        plain, offset = zstd.decompress(content[offset : offset + size]), offset + size
        _follows(sha256(plain).digest() == chunk_hash, "a chunk", cut)
        (unpacker := msgpack.Unpacker(use_list=False)).feed(plain)
        for tag, value, *_ in unpacker:
            if not first:
                rows.update([value] * (tag in (1, 3)))
            elif type(value) is bytes:
                kept = msgpack.unpackb(value, use_list=False)
                expect(kept == records[tag - 1], "a snapshot has another event", tag)
    fold = Fold(parse([records[:cut]]))
    leases, handoffs = fold.leases.values(), fold.handoffs.values()
    # A record of format 1 lacks a handoff's last fields.
    same = {row[:13] for row in rows} == {row[:13] for row in (*leases, *handoffs)}
    expect(same, "a snapshot is not the fold of the archive at", cut)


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


def read_files(files, pieces=None):
    """`files` maps the name of each segment and snapshot, and of the mark, to its content."""
    slots = [
        struct.unpack("<16sQ32s", slot[:56])
        for slot in (files["mark"][8:68], files["mark"][68:128])
        if crc32(slot[:56]).to_bytes(4, "little") == slot[56:]
    ]
    book_id, marked, marked_link = max(slots)
    snapshot = max((name for name in files if name.endswith(".snapshot")), default=None)
    cut = int(snapshot[:20]) if snapshot else 0
    chain, full, rules = _Chain(book_id), True, 1
    if snapshot:
        archived = read_archive(pieces, cut)
        first = max(name for name in files if name.endswith(".seg") and int(name[:20]) <= cut + 1)
        chain.seq, chain.link = struct.unpack_from("<Q32s", files[first], 28)
    links = {chain.seq: chain.link}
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
            chain.commits = chain.commits[: -1 if chain.seq <= cut else None]
            if (rules := records[-1][1]) > version:
                fenced = full and any(record[0] == _UPGRADE for record in records)
                expect(fenced, "format 1 is not fenced out: its segment goes on after", chain.seq)
    _follows(links.get(marked) == marked_link, "the mark", marked)
    later = [name for name in files if name.endswith(".seg") and int(name[:20]) > chain.seq + 1]
    _follows(not later, "a gap", chain.seq)
    if snapshot:
        _follows(links.get(cut) == archived.link, "the cut", cut)
        _check_snapshot(files[snapshot], commits := archived.commits + chain.commits)
        return commits, chain.link
    return chain.commits, chain.link


def _read_rows(head, rows, pieces):
    version, book_id, *last = head[0], head[1][:16], *head[2:]
    cut = max((-seq for seq, _, _ in rows if -(2**41) < seq < 0), default=0)
    chain, bodies = (
        read_archive(pieces, cut) if cut else _Chain(book_id),
        {r[0]: r[1] for r in rows},
    )
    for seq, body, link in rows:
        if seq > cut:
            chain.add(body)
        _follows(seq < cut or (seq, link) == (chain.seq, chain.link), "the row", seq)
    if cut:
        first = -(2**62) + int.from_bytes(bodies[-cut], "big") * 2**21
        pages = (body for seq, body in bodies.items() if first <= seq < first + 2**21)
        _check_snapshot(b"".join(pages), chain.commits)
    rules = chain.commits[-1][-1][1] if rows else 1
    _follows(version in (rules, 2) and last == [chain.seq, chain.link], "the head", chain.seq)
    return chain.commits, chain.link


def _read_sqlite(path, pieces):
    with closing(sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)) as database:
        database.execute("BEGIN")
        head = database.execute("SELECT format, id, seq, hash FROM leasebook_head").fetchone()
        rows = database.execute("SELECT seq, body, hash FROM leasebook_commits ORDER BY seq")
        return _read_rows(head, rows.fetchall(), pieces)


def _read_postgres(url, pieces):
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
        return _read_rows(head, rows.fetchall(), pieces)


def read(location, archive=None):
    """The book at a directory or a URL."""
    pieces = archive and {path.name: path.read_bytes() for path in Path(archive).glob("*.zst")}
    if (location := str(location)).startswith("postgresql://"):
        return _read_postgres(location, pieces)
    if location.startswith("sqlite://"):
        return _read_sqlite("/" + location.removeprefix("sqlite://").lstrip("/"), pieces)
    paths = [Path(location, "mark"), *sorted(Path(location).glob("*.s*"))]
    return read_files({path.name: path.read_bytes() for path in paths}, pieces)
