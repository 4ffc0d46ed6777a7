"""Reads a book with nothing but docs/format.md and msgpack."""

import struct
from hashlib import sha256
from pathlib import Path
from zlib import crc32

import msgpack


def read_book(directory):
    """Every record as a list, and the chain hash after the last."""
    events, link = [], None
    while (path := Path(directory, f"{len(events) + 1:020}.seg")).exists():
        data = path.read_bytes()
        magic, version, book_id, before, previous, capacity, crc = struct.unpack_from(
            "<8sI16sQ32sII", data
        )
        link = link or sha256(b"leasebook" + book_id).digest()
        assert (magic, crc) == (b"LEASEBK\n", crc32(data[:72])) and version in (1, 2)
        assert (before, previous) == (len(events), link)
        offset = 76
        while offset < capacity and data[offset : offset + 2] == b"\xc1\xff":
            crc, length, first, _, chain = struct.unpack_from("<IIQI8s", data, offset + 2)
            end = offset + 30 + length
            assert (crc, first) == (crc32(data[offset + 6 : end], offset), len(events) + 1)
            for record in msgpack.unpackb(data[offset + 30 : end]):
                link = sha256(link + record).digest()
                events.append(msgpack.unpackb(record))
            assert link[:8] == chain
            offset = end
        if offset < capacity:
            break
    mark = Path(directory, "mark").read_bytes()
    slots = [
        slot
        for slot in (mark[8:68], mark[68:128])
        if crc32(slot[:56]).to_bytes(4, "little") == slot[56:]
    ]
    assert max(struct.unpack_from("<16sQ", slot)[1] for slot in slots) <= len(events)
    return events, link
