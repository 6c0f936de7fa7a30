"""A folder that several processes use, and that goes even if they are all killed.

Each holds a shared lock on a file in it, which the kernel releases however the process ends. A
process id could not tell that: it is reused, and means nothing in another container.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_LOCK = "lock"


def make(prefix: str) -> str:
    """A new folder until this process ends. Abandoned ones with this prefix are removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{prefix}*/{_LOCK}"):
        with suppress(OSError):  # It is in use, or another user's.
            _remove_if_abandoned(lock)
    folder = tempfile.mkdtemp(prefix=prefix)
    atexit.register(_remove, folder, owner=os.getpid())
    # Nobody may find the file before it is locked. On a file system without locks, nobody does.
    descriptor, name = tempfile.mkstemp(dir=folder)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.rename(name, Path(folder, _LOCK))
    return folder


def join(folder: str) -> bool:
    """Keep another process's folder from being swept while this one lives. False if it is gone."""
    with suppress(OSError):
        fcntl.flock(os.open(Path(folder, _LOCK), os.O_RDONLY), fcntl.LOCK_SH)
    return Path(folder).is_dir()


def _remove_if_abandoned(lock: Path) -> None:
    descriptor = os.open(lock, os.O_RDWR | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(lock.parent)
    finally:
        os.close(descriptor)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)
