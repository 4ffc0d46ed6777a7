"""How a location is spelled, and how it is shown without its password."""

import os
import re
import time

Location = str | os.PathLike[str]
MEMORY = ":memory:"


def aside_suffix() -> str:
    """Follows the name of a book that was replaced."""
    return f".replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"


def redacted(text: str) -> str:
    """`text` without the password of any connection string in it."""
    if "://" not in text and "password" not in text:
        return text
    text = re.sub(r"(?i)(?<=[?&])(ssl)?password=[^&]*&?", "", text)
    text = re.sub(r"(?i)\b(ssl)?password\s*=\s*('[^']*'|\S*)", "", text)
    # Up to the last @ before the options, because people leave @, / and ? in passwords unescaped.
    address = re.split(r"\?(?=\w+=)", text)[0]
    if "@" not in address and not re.search(r"://[^:/]*(:[0-9]+)?(/|$)", address):
        address = text
    return (re.sub(r"(?s)(://[^:/@]*):.*@", r"\1@", address) + text[len(address) :]).rstrip("?&")
