"""The mode, owner and group of a book's new files."""

import os
import sys
from contextlib import suppress


def permit(path: str, like: str | int, directory: bool = False) -> None:
    """Give `path` this mode, or the mode and owner of that file, whatever the umask.

    What is open to a group belongs to the group of its directory, setgid or not. A user's book
    stays theirs when root writes to it.
    """
    if sys.platform == "win32":
        return
    model = os.stat(like if isinstance(like, str) else os.path.dirname(path))
    mode = model.st_mode & 0o666 if isinstance(like, str) else like
    owner = model.st_uid if isinstance(like, str) and os.geteuid() == 0 else -1
    # A file system without owners, a group that we are not in, or a leftover of another member's
    # keeps what it has.
    if owner >= 0 or mode & 0o060:
        with suppress(OSError):
            os.chown(path, owner, model.st_gid)
    if directory:
        mode |= (mode & 0o444) >> 2 | (0o2000 if mode & 0o060 else 0)
    with suppress(PermissionError):
        os.chmod(path, mode)
