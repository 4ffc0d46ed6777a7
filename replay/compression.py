"""Zstandard, for snapshots and archives. It is imported only when one of those is used."""

from compression import zstd

_MOST_BYTES = 1 << 30
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 6,
    zstd.CompressionParameter.checksum_flag: 1,
}


def compressed(content: bytes) -> bytes:
    return zstd.compress(content, options=_OPTIONS)


def decompressed(frame: bytes) -> bytes:
    """Raises `ValueError` unless it is one whole, sound frame."""
    reader = zstd.ZstdDecompressor()
    try:
        content = reader.decompress(frame, _MOST_BYTES)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None
    if not reader.eof or reader.unused_data:
        raise ValueError("it is cut short, or has bytes after its end")
    return content
