"""These temporary folders are shared by processes, and cleaned up even if all of them are killed.

Each process holds a shared lock on a file in the folder, which the kernel releases however the
process ends. The next `make` removes folders that nobody has locked. A process id would not do,
because ids are reused and mean nothing in another container.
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
    """Create a folder that lasts until this process ends, and remove abandoned ones like it."""
    for lock in Path(tempfile.gettempdir()).glob(f"{prefix}*/{_LOCK}"):
        with suppress(OSError):  # The folder is in use, or belongs to another user.
            _remove_if_abandoned(lock)
    folder = tempfile.mkdtemp(prefix=prefix)
    atexit.register(_remove, folder, owner=os.getpid())
    # The file gets its name only once it is locked, or another process could remove the folder. On
    # a file system without locks it never gets the name, so nobody else removes the folder.
    descriptor, name = tempfile.mkstemp(dir=folder)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.rename(name, Path(folder, _LOCK))
    return folder


def join(folder: str) -> bool:
    """Keep another process's folder for as long as this one runs. Return False if it is gone."""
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
