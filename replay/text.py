"""Keeps users' text from being taken for anything else."""


def visible(text: str) -> str:
    """`text` on one line, with control and direction characters spelled out."""
    if text.isprintable():
        return text
    # Some scripts can't be written without the two joiners.
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text)
