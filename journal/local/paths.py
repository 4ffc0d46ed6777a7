"""The one spelling of a path that the system is given, and the one that people are shown."""

import ntpath
import os
import sys

_EXTENDED, _EXTENDED_UNC = "\\\\?\\", "\\\\?\\UNC\\"


def windows_plain(path: str) -> str:
    if path[:8].upper().replace("/", "\\") == _EXTENDED_UNC:
        return "\\\\" + path[8:]
    if path[:4].replace("/", "\\") == _EXTENDED and path[5:6] == ":":
        return path[4:]
    return path


def windows_extended(path: str) -> str:
    """An absolute path in the form that lifts the limit of 260 characters.

    Windows takes that form literally, so slashes and dots must be resolved first.
    """
    plain = ntpath.normpath(windows_plain(path))
    if plain.startswith((_EXTENDED, "\\\\.\\")):
        return plain
    return _EXTENDED_UNC + plain[2:] if plain.startswith("\\\\") else _EXTENDED + plain


def shown(path: str) -> str:
    path = os.path.expanduser(path)
    if sys.platform == "win32":
        return os.path.abspath(windows_plain(path))
    # `link/..` is not the directory that holds the link.
    return os.path.realpath(path) if ".." in path else os.path.abspath(path)


def native(path: str) -> str:
    return windows_extended(shown(path)) if sys.platform == "win32" else shown(path)
