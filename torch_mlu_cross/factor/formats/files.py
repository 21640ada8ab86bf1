"""Text in and out of files."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import FileFormatError

MAX_CHARACTERS = 1 << 30
# A cost squares these. Larger ones are placeholders such as DBL_MAX, which overflow.
MAX_MAGNITUDE = 1e150
OUT_OF_RANGE = f"a NaN or an infinite number, or one beyond {MAX_MAGNITUDE:g}"


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a UTF-8 file. Other bytes matter only where they are outside a comment."""
    too_large = FileFormatError(f"{path}: larger than the limit of {MAX_CHARACTERS:,} bytes")
    if os.path.getsize(path) > MAX_CHARACTERS:
        raise too_large
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        # A pipe has no size to ask for.
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise too_large
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FileFormatError(
            f"{path}:{line}: this is not UTF-8 text; is it compressed, or UTF-16?"
        )
    return text.split("\n")


def write_lines(path: str | os.PathLike[str], lines: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise the `OSError` that opening `path` for writing would, without touching it."""
    target, exists = Path(path).resolve(), os.path.exists(path)
    if target.is_dir():
        code = errno.EISDIR
    elif not exists and not target.parent.is_dir():
        code = errno.ENOENT
    elif not os.access(path if exists else target.parent, os.W_OK):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), os.fspath(path))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[Any]]:
    """A binary file that takes the place of `path` only once it is complete."""
    # A rename would replace a file that its owner has made read-only.
    require_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device, which must not be replaced.
            with open(path, "wb") as file:
                yield file
            return
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def join(*fields: object) -> str:
    """One line. Python prints a float with the digits that it takes to read it back exactly."""
    return " ".join(map(str, fields))
