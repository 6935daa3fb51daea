"""Checking paths, and writing files so that a failure loses nothing."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from diffperf.errors import InputError

PathLike = str | os.PathLike[str]

_LONGEST_PATH, _LONGEST_NAME = 4000, 255
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

_roles: ContextVar[dict[tuple[int, int], str] | None] = ContextVar("roles", default=None)
"""Whether each file that the running command has touched is an input or an output."""


def expand(path: PathLike) -> Path:
    """`path` with `~` expanded, or an error if no file can have such a name."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the name of a file, not a {type(path).__name__}")
    text = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        name = os.fsencode(text)
    except UnicodeError:
        name = b"\0"
    if (
        b"\0" in name
        or len(name) > _LONGEST_PATH
        or max(map(len, name.split(b"/"))) > _LONGEST_NAME
    ):
        raise InputError(f"{text!r:.80} cannot be the name of a file")
    return Path(text)


@contextlib.contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within this block, a file cannot be both an input and an output.

    Every command runs inside it. Readers call `note_input` and writers call `check_writable`,
    and whichever comes second for the same file raises.
    """
    token = _roles.set({})
    try:
        yield
    finally:
        _roles.reset(token)


@contextlib.contextmanager
def resuming() -> Iterator[None]:
    """Within this block, an output may be read, in order to carry on from what it holds."""
    token = _roles.set(None)
    try:
        yield
    finally:
        _roles.reset(token)


def _claim(path: PathLike, status: os.stat_result, role: str) -> None:
    """Record a file as an `input` or an `output`, and raise if it is already the other."""
    roles = _roles.get()
    if roles is None or not stat.S_ISREG(status.st_mode):
        return
    if roles.setdefault((status.st_dev, status.st_ino), role) != role:
        raise InputError(f"cannot write {path}: it is an input too; name another output")


def note_input(path: PathLike) -> None:
    """Record that the running command reads this file, under whatever name or link."""
    _claim(path, expand(path).stat(), "input")


def _is_read_only(path: Path) -> bool:
    # The superuser may write anything, so the permission bits are asked as well.
    return not (os.access(path, os.W_OK) and path.stat().st_mode & _WRITE_BITS)


def check_writable(path: PathLike) -> None:
    """Refuse an output path before any long work is spent on it."""
    target = expand(path)
    try:
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; name a file")
        if target.exists():
            _claim(path, target.stat(), "output")
            if _is_read_only(target):
                raise InputError(f"cannot write {path}: it is read-only; name another output")
            if not target.is_file():
                return
        folder = target.resolve().parent
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: the folder {folder} does not exist")
        if _is_read_only(folder):
            raise InputError(f"cannot write {path}: the folder {folder} is read-only")
    except (OSError, RuntimeError) as error:  # The second is for a loop of links.
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def check_outputs(*paths: PathLike | None) -> None:
    """Refuse outputs that cannot be written, or that would replace each other."""
    taken = set()
    for path in filter(None, paths):
        check_writable(path)
        if (resolved := expand(path).resolve()) in taken:
            raise InputError(f"{path} is named twice and would be overwritten; choose another name")
        taken.add(resolved)


@contextlib.contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once the block has finished.

    A kill, an exception or a full disk leaves the previous file whole.
    """
    check_writable(path)
    given = expand(path)
    if given.exists() and not given.is_file():  # A device or a pipe must not be replaced.
        scratch = None
    else:
        target = given.resolve()
        scratch = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        yield scratch or given
        if scratch:
            with scratch.open("rb+") as stream:
                os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if scratch:
            scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: PathLike, writer: str) -> Iterator[None]:
    """Keep another `writer`, such as a sweep, off an output. The lock ends with its process."""
    import filelock

    check_writable(path)
    target = expand(path).resolve()
    if target.exists() and not target.is_file():  # A device keeps nothing to lose.
        yield
        return
    lock = filelock.FileLock(target.with_name(f".{target.name[:200]}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another {writer} is writing {path}; wait until it ends, or name another output"
        ) from None
    except OSError as error:
        raise InputError(f"cannot lock {path}: {error.strerror}") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows removes the file only as it is released.
            Path(lock.lock_file).unlink()
        lock.release()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def beside(folder: Path, name: str) -> str:
    """The file of that name in `folder` if there is one, and otherwise the name."""
    path = folder / name.strip().replace("\\", "/")
    return str(path) if name.strip() and os.path.exists(path) else name  # noqa: PTH110
