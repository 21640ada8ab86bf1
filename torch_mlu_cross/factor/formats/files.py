"""Bytes and text in and out of files, compressed files and the standard streams."""

import bz2
import contextlib
import errno
import gzip
import io
import lzma
import os
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

from ..errors import FileFormatError

PathLike: TypeAlias = str | os.PathLike[str]

MAX_CHARACTERS = 1 << 30
# A cost squares these. Larger ones are placeholders such as DBL_MAX, which overflow.
MAX_MAGNITUDE = 1e150
OUT_OF_RANGE = f"a NaN or an infinite number, or one beyond {MAX_MAGNITUDE:g}"
# The text that stands for standard input or output. `Path("-")` is a file of that name.
STANDARD_STREAM = "-"

_COMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_CHUNK = 1 << 20
# As many as Linux follows.
_MOST_LINKS = 40


def name_of(path: PathLike) -> str:
    """An input as messages call it."""
    return "standard input" if path == STANDARD_STREAM else os.fspath(path)


def read_lines(path: PathLike, limit: int | None = None) -> Iterator[str]:
    """The lines of a UTF-8 file, each with its line end. Other bytes are written back as they were.

    `limit` counts the unpacked bytes, and is `MAX_CHARACTERS` if left out.
    """
    name, limit, text = name_of(path), limit or MAX_CHARACTERS, io.BytesIO()
    too_large = FileFormatError(f"{name}: larger than the limit of {limit:,} bytes")
    if path != STANDARD_STREAM and os.path.getsize(path) > limit:
        raise too_large
    with _opened(path) as file:
        try:
            while chunk := file.read(_CHUNK):
                if text.tell() + len(chunk) > limit:
                    raise too_large
                text.write(chunk)
                if b"\0" in chunk:
                    line = text.getvalue().partition(b"\0")[0].count(b"\n") + 1
                    raise FileFormatError(
                        f"{name}:{line}: this is not UTF-8 text; is it UTF-16, or compressed under "
                        f"a name that does not end in {', '.join(_COMPRESSORS)}?"
                    )
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):
                raise
            raise FileFormatError(f"{name}: cannot be unpacked: {error}") from None
    text.seek(0)
    return io.TextIOWrapper(text, encoding="utf-8-sig", errors="surrogateescape")


def encoded(lines: Iterable[str]) -> bytes:
    return "".join([f"{line}\n" for line in lines]).encode(errors="surrogateescape")


def write_lines(path: PathLike, lines: Iterable[str]) -> None:
    write_all({path: encoded(lines)})


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A binary file whose content goes to `path` only once it is complete."""
    buffer = io.BytesIO()
    yield buffer
    write_all({path: buffer.getvalue()})


def write_all(contents: Mapping[Any, bytes]) -> None:
    """Write each path's bytes. Plain files are replaced, and only once all are complete."""
    partials: dict[PathLike, Path] = {}
    try:
        for path, data in contents.items():
            # A rename would replace a file that its owner has made read-only.
            require_writable(path)
            if compressor := _compressor(path):
                data = compressor.compress(data)
            if is_replaced(path):
                partials[path] = Path(path).resolve().with_name(f".{uuid.uuid4().hex}.partial")
                _write_durably(partials[path], data)
            else:
                _write_through(path, data)
        for path, partial in partials.items():
            _replace(Path(path).resolve(), partial)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()


def require_writable(path: PathLike) -> None:
    """Raise the `OSError` that writing `path` would, without touching it."""
    if (descriptor := descriptor_of(path)) is not None:
        try:
            os.write(descriptor, b"")
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        return
    folder = Path(os.path.realpath(path)).parent
    try:
        os.stat(path)
    except FileNotFoundError:
        if not folder.is_dir() or os.fspath(path).endswith(os.sep):
            raise
        needed = [folder]
    else:
        needed = [Path(path), folder] if is_replaced(path) else [Path(path)]
    if os.path.isdir(path):
        raise _error(errno.EISDIR, path)
    if not all(os.access(one, os.W_OK) for one in needed):
        raise _error(errno.EACCES, path)


def is_replaced(path: PathLike) -> bool:
    """Whether an output is a plain file of its own, and no stream, device or one of two hard links."""
    if descriptor_of(path) is not None:
        return False
    return not os.path.exists(path) or (os.path.isfile(path) and os.stat(path).st_nlink == 1)


def descriptor_of(path: PathLike) -> int | None:
    """The open file of this process that an output stands for, as `/dev/stdout` stands for 1."""
    if path == STANDARD_STREAM:
        return 1
    link = os.path.abspath(path)
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(link)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if not os.path.islink(link):
            break
        link = os.path.join(folder, os.readlink(link))
    # The shell may have opened the very file that is named, as in `--tum log >> log`.
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def join(*fields: object) -> str:
    """One line. Python prints a float with the digits that it takes to read it back exactly."""
    return " ".join(map(str, fields))


def _compressor(path: PathLike) -> Any:
    return _COMPRESSORS.get(Path(path).suffix.lower())


def _opened(path: PathLike) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path != STANDARD_STREAM:
        opener: Any = (_compressor(path) or io).open
        return opener(path, "rb")
    if sys.stdin is None:
        raise _error(errno.EBADF, name_of(path))
    return contextlib.nullcontext(sys.stdin.buffer)


def _error(code: int, path: PathLike) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _write_through(path: PathLike, data: bytes) -> None:
    descriptor = descriptor_of(path)
    if descriptor is not None:
        # What was printed comes first.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    # Opening a stream anew by its name would empty the file behind it, and lose the shell's `>>`.
    with open(path if descriptor is None else os.dup(descriptor), "wb") as file:
        file.write(data)


def _replace(target: Path, partial: Path) -> None:
    if target.exists():
        shutil.copymode(target, partial)
    try:
        os.replace(partial, target)
    except OSError as error:
        # A file that is mounted into a container, or is another user's in a folder such as /tmp.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(partial, target)
