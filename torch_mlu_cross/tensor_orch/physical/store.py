"""The cache: one SQLite file, which several processes may share."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..._warn import warn_caller
from ..errors import CacheError

DEFAULT_FOLDER, FILE_NAME = ".cache", "tensor_orch.sqlite3"
_APPLICATION_ID, _FORMAT = 0x4F524348, 1
_SCHEMA = (
    "CREATE TABLE cells (key BLOB PRIMARY KEY, function TEXT, used REAL, size INTEGER, checksum BLOB)"
    " WITHOUT ROWID",
    "CREATE TABLE parts (key BLOB, part INTEGER, data BLOB, PRIMARY KEY (key, part))",
)
# SQLite takes no value over 1 GB.
_PART_BYTES = 1 << 26
_FLUSH_SECONDS, _FLUSH_BYTES, _FLUSH_CELLS = 0.25, 1 << 26, 20_000
_WAIT_SECONDS, _KEYS_AT_ONCE = 60, 900


class DamagedError(CacheError):
    """The file as a whole cannot be read."""


class Store:
    """Encoded values by key. What is `put` is committed within a quarter of a second."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from xxhash import xxh3_64_digest

        self.path, self._checksum = Path(folder).expanduser().absolute() / FILE_NAME, xxh3_64_digest
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._pending: list[tuple[bytes, str, bytes]] = []
        self._pending_bytes = 0
        self._error: CacheError | None = None
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self.path, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
            except BaseException:
                self._database.close()
                raise
        self._flusher = threading.Thread(target=self._keep_flushing, daemon=True)
        self._flusher.start()

    def get(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """The keys that have a whole entry, with it."""
        now = time.time()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            among = f"key IN ({','.join('?' * len(some))})"
            query = (
                f"SELECT key, used, checksum, data FROM cells JOIN parts USING (key) WHERE {among}"
            )
            with self._explained():
                rows = self._database.execute(query + " ORDER BY key, part", some).fetchall()
            # An hour is exact enough for pruning, and spares a warm run from writing.
            if any(not isinstance(used, float) or used < now - 3600 for _, used, *_ in rows):
                with contextlib.suppress(CacheError), self._transaction():
                    self._database.execute(f"UPDATE cells SET used = ? WHERE {among}", [now, *some])
            pieces: dict[tuple[bytes, bytes], list[bytes]] = {}
            for key, _, checksum, data in rows:
                pieces.setdefault((key, checksum), []).append(
                    data if isinstance(data, bytes) else b""
                )
            for (key, checksum), parts in pieces.items():
                value = b"".join(parts)
                if self._checksum(value + key) == checksum:
                    yield key, value

    def put(self, key: bytes, function: str, value: bytes) -> None:
        with self._lock:
            self._pending.append((key, function, value))
            self._pending_bytes += len(value)
            if (
                self._error
                or self._pending_bytes > _FLUSH_BYTES
                or len(self._pending) > _FLUSH_CELLS
            ):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                now, pending = time.time(), sorted(self._pending)
                cells = [(k, name, now, len(v), self._checksum(v + k)) for k, name, v in pending]
                parts = (
                    (key, part, value[start : start + _PART_BYTES])
                    for key, _, value in pending
                    for part, start in enumerate(range(0, len(value), _PART_BYTES))
                )
                with self._transaction():
                    self._database.executemany(
                        "DELETE FROM parts WHERE key = ?", (c[:1] for c in cells)
                    )
                    self._database.executemany("REPLACE INTO cells VALUES (?, ?, ?, ?, ?)", cells)
                    self._database.executemany("REPLACE INTO parts VALUES (?, ?, ?)", parts)
            self._pending, self._pending_bytes, self._error = [], 0, None

    def summary(self) -> list[tuple[str, int, int, float]]:
        """For each function: its cells, their bytes, and when one was last used."""
        query = (
            "SELECT function, count(*), sum(size), max(used) FROM cells GROUP BY 1 ORDER BY 3 DESC"
        )
        with self._explained():
            return self._database.execute(query).fetchall()

    def prune(
        self, used_before: float = 0, keep_bytes: float | None = None, function: str | None = None
    ) -> int:
        """Delete what is older, is of that function, or does not fit, the least recently used first."""
        newer = "sum(size) OVER (ORDER BY used DESC, key)"
        unwanted = "used < ? OR total > ? OR function = ?"
        chosen = f"SELECT key FROM (SELECT *, {newer} AS total FROM cells) WHERE {unwanted}"
        with self._transaction():
            delete = f"DELETE FROM cells WHERE key IN ({chosen})"
            count = self._database.execute(delete, (used_before, keep_bytes, function)).rowcount
            self._database.execute("DELETE FROM parts WHERE key NOT IN (SELECT key FROM cells)")
        with self._explained():
            self._database.executescript(
                "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)"
            )
        return count

    def close(self) -> None:
        """Let go of the file. Call `flush` first to hear of any error."""
        self._closing.set()
        self._flusher.join()
        self._database.close()

    def _prepare(self) -> None:
        def pragma(text: str) -> Any:
            return (self._database.execute(f"PRAGMA {text}").fetchone() or [None])[0]

        if pragma("page_count") == 0:
            pragma("auto_vacuum = INCREMENTAL")
        if pragma("application_id") == 0:
            with self._transaction():
                if not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in _SCHEMA:
                        self._database.execute(statement)
                    pragma(f"application_id = {_APPLICATION_ID}")
                    pragma(f"user_version = {_FORMAT}")
        if pragma("application_id") != _APPLICATION_ID:
            raise CacheError(f"{self.path} is some other program's database")
        if (found := pragma("user_version")) != _FORMAT:
            raise CacheError(
                f"{self.path} has format {found}, and this release reads {_FORMAT}: upgrade it"
            )
        # SQLite does not wait for this lock. Whoever holds it is making the same change.
        with contextlib.suppress(sqlite3.OperationalError):
            pragma("journal_mode = WAL")
        pragma("synchronous = NORMAL")
        pragma("cache_size = -65536")

    def _keep_flushing(self) -> None:
        # On a thread of its own, so that a long cell does not hold back those before it.
        while not self._closing.wait(_FLUSH_SECONDS):
            try:
                self.flush()
            except CacheError as error:
                self._error = error

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explained(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.OperationalError, OSError) as error:
                raise self._cause(error) from None
            except sqlite3.DatabaseError as error:
                raise self._damaged(error) from None

    def _cause(self, error: Exception) -> CacheError:
        folder, text = self.path.parent, str(error)
        if text.startswith(("no such table", "no such column")):
            return self._damaged(error)
        if isinstance(error, FileExistsError | NotADirectoryError):
            text = f"{folder} is not a folder"
        elif any(os.path.exists(p) and not os.access(p, os.W_OK) for p in (folder, self.path)):
            text = f"it is read-only ({error})"
        elif "disk" in text.lower() or "space" in text:
            text += (
                ". If the disk is full, free some space, as by `torch-mlu-cross cache prune`; "
                "the cells stored so far are kept"
            )
        return CacheError(f"the cache {self.path} cannot be used: {text}")

    def _damaged(self, error: Exception) -> DamagedError:
        remedy = (
            f"`torch-mlu-cross cache clear {self.path.parent}` resets it"
            if bears_our_mark(self.path)
            else "nothing shows that it ever was a cache, so move or delete it yourself"
        )
        return DamagedError(f"the cache {self.path} is damaged ({error}); {remedy}")


def bears_our_mark(path: Path) -> bool:
    """Whether the header has our application id. It reads a file that SQLite has given up on."""
    with path.open("rb") as file:
        return file.read(72)[68:] == _APPLICATION_ID.to_bytes(4, "big")


@contextlib.contextmanager
def opened(folder: str | os.PathLike[str] | None) -> Iterator[Store | None]:
    """The store for one run, or None if there is to be none or it is damaged."""
    store = None
    if folder is not None:
        with forgiving_damage():
            store = Store(folder)
    try:
        yield store
    finally:
        if store:
            with contextlib.closing(store), forgiving_damage():
                store.flush()


@contextlib.contextmanager
def forgiving_damage() -> Iterator[None]:
    """Damage costs only the time to compute again, so it is a warning."""
    try:
        yield
    except DamagedError as error:
        warn_caller(str(error))
