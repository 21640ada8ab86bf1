"""The cache: one SQLite file, which several processes may share."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..._warn import warn_caller
from ..errors import CacheError

DEFAULT_FOLDER, FILE_NAME = ".cache", "tensor_orch.sqlite3"
_APPLICATION_ID, _FORMAT = 0x4F524348, 2
_FORMAT_1 = (
    "CREATE TABLE cells (key BLOB PRIMARY KEY, function TEXT, used REAL, size INTEGER, checksum BLOB)"
    " WITHOUT ROWID",
    "CREATE TABLE parts (key BLOB, part INTEGER, data BLOB, PRIMARY KEY (key, part))",
)
# A new cache is made as one of format 1 and migrated, so that the two cannot differ.
_ADDED_COLUMNS = {
    "coords": "TEXT",
    "seconds": "REAL",
    "call": "BLOB",
    "arguments": "BLOB",
    "record": "BLOB",
}
_NOTES = "notes (id BLOB PRIMARY KEY, text TEXT) WITHOUT ROWID"
_TO_FORMAT_2 = (
    *(f"ALTER TABLE cells ADD COLUMN {name} {kind}" for name, kind in _ADDED_COLUMNS.items()),
    f"CREATE TABLE {_NOTES}",
    "CREATE INDEX former ON cells (function) WHERE call IS NULL",
    "PRAGMA user_version = 2",
)
# Lets a file that cannot be written be read as if it had been migrated.
_AS_FORMAT_2 = (
    f"CREATE TEMP VIEW cells AS SELECT *, NULL AS {', NULL AS '.join(_ADDED_COLUMNS)} FROM main.cells",
    f"CREATE TEMP TABLE {_NOTES}",
)
# SQLite takes no value over 1 GB.
_PART_BYTES = 1 << 26
_FLUSH_SECONDS, _FLUSH_BYTES, _FLUSH_CELLS = 0.25, 1 << 26, 20_000
_WAIT_SECONDS, _KEYS_AT_ONCE = 60, 900


class DamagedError(CacheError):
    """The file as a whole cannot be read."""


class Entry(NamedTuple):
    """A cell to be stored. docs/sweep-cache.md explains the columns."""

    key: bytes
    function: str
    value: bytes
    coords: str = ""
    seconds: float | None = None
    call: bytes = b""
    arguments: bytes = b""
    record: bytes | None = None


class Store:
    """Encoded values by key. What is `put` is committed within a quarter of a second.

    Attributes:
        vet: gives those of some entries that may be committed. It is called just before they are,
            on any thread. If it is slow, commits are spaced so that it takes a tenth of the time.
        tick: is called before each commit that the store makes by itself, on its own thread.
        notes: by id, the texts that entries name as their `call` or `record`.
    """

    _migrates = True

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from xxhash import xxh3_64_digest

        self.path, self._checksum = Path(folder).expanduser().absolute() / FILE_NAME, xxh3_64_digest
        self._lock, self._closing = threading.RLock(), threading.Event()
        self.vet: Callable[[list[Entry]], list[Entry]] = list
        self.tick: Callable[[], None] = lambda: None
        self.notes: dict[bytes, str] = {}
        self._pending: list[Entry] = []
        self._pending_bytes, self._vetting_seconds = 0, 0.0
        self._error: CacheError | None = None
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self.path, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare()
                self._opened_version = self._data_version()
            except BaseException:
                self._database.close()
                raise
        self._flusher = threading.Thread(target=self._keep_flushing, daemon=True)
        self._flusher.start()

    def get(
        self, keys: Sequence[bytes], touch: bool = True
    ) -> Iterator[tuple[bytes, bytes, bytes | None]]:
        """The keys that have a whole entry, with its value and record. `touch` marks them as used."""
        now = time.time()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            among = f"key IN ({','.join('?' * len(some))})"
            query = "SELECT key, used, checksum, record, data FROM cells JOIN parts USING (key)"
            with self._explained():
                found = self._database.execute(f"{query} WHERE {among} ORDER BY key, part", some)
                rows = found.fetchall()
            # An hour is exact enough for pruning, and spares a warm run from writing.
            if touch and any(not isinstance(row[1], float) or row[1] < now - 3600 for row in rows):
                with contextlib.suppress(CacheError), self._transaction():
                    self._database.execute(f"UPDATE cells SET used = ? WHERE {among}", [now, *some])
            pieces: dict[tuple[bytes, bytes, Any], list[bytes]] = {}
            for key, _, checksum, record, data in rows:
                pieces.setdefault((key, checksum, record), []).append(
                    data if isinstance(data, bytes) else b""
                )
            for (key, checksum, record), parts in pieces.items():
                value = b"".join(parts)
                ending = key + record if isinstance(record, bytes) else key
                if self._checksum(value + ending) == checksum:
                    yield key, value, record

    def note(self, name: bytes) -> str | None:
        with self._explained():
            row = self._database.execute("SELECT text FROM notes WHERE id = ?", [name]).fetchone()
        return row[0] if row and isinstance(row[0], str) else None

    def origins(self, functions: Collection[str]) -> list[tuple[str, str, bytes, bytes]]:
        """The function, coords, call and arguments of each of their cells, the latest last."""
        query = "SELECT function, coords, call, arguments FROM cells WHERE function IN"
        with self._explained():
            marks = ",".join("?" * len(functions))
            return self._database.execute(
                f"{query} ({marks}) ORDER BY used", [*functions]
            ).fetchall()

    def has_former(self, functions: Collection[str]) -> bool:
        """Whether any of them has a cell from format 1."""
        query = "SELECT 1 FROM cells WHERE call IS NULL AND function = ? LIMIT 1"
        with self._explained():
            return any(self._database.execute(query, [name]).fetchone() for name in functions)

    def adopt(self, pairs: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """Those pairs of a key of format 1 and of today's key for which the first stands in.

        A cell is tied to the first new key that it is asked for, so that an edit which only the
        new keys show makes it a miss. One that is stored under the new key comes before it.
        """
        query = (
            "SELECT arguments FROM cells WHERE key = ? AND call IS NULL"
            " AND NOT EXISTS (SELECT 1 FROM cells WHERE key = ?)"
        )
        with self._explained():
            rows = [(x, row) for x in pairs if (row := self._database.execute(query, x).fetchone())]
        if untied := [(new, old) for (old, new), row in rows if row[0] is None]:
            with contextlib.suppress(CacheError), self._transaction():
                self._database.executemany("UPDATE cells SET arguments = ? WHERE key = ?", untied)
        return [pair for pair, row in rows if row[0] in (None, pair[1])]

    def put(self, *entries: Entry) -> None:
        with self._lock:
            self._pending += entries
            self._pending_bytes += sum([len(entry.value) for entry in entries])
            if (
                self._error
                or self._pending_bytes > _FLUSH_BYTES
                or len(self._pending) > _FLUSH_CELLS
            ):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                started = time.monotonic()
                entries = self.vet(self._pending)
                self._vetting_seconds = time.monotonic() - started
                self._write(sorted(entries, key=lambda entry: entry[0]))
            self._pending, self._pending_bytes, self._error = [], 0, None

    def _write(self, entries: list[Entry]) -> None:
        now, checksum = time.time(), self._checksum
        cells = [
            (key, name, now, len(value), checksum(value + key + (record or b"")), *rest, record)
            for key, name, value, *rest, record in entries
        ]
        parts = (
            (entry.key, part, entry.value[start : start + _PART_BYTES])
            for entry in entries
            for part, start in enumerate(range(0, len(entry.value), _PART_BYTES))
        )
        # With every commit, as another process may have pruned a note that no cell named yet.
        named = {entry.call for entry in entries} | {entry.record for entry in entries}
        notes = [(name, self.notes[name]) for name in named if name in self.notes]
        with self._transaction():
            self._database.executemany("DELETE FROM parts WHERE key = ?", (c[:1] for c in cells))
            self._database.executemany(f"REPLACE INTO cells VALUES (?{', ?' * 9})", cells)
            self._database.executemany("REPLACE INTO parts VALUES (?, ?, ?)", parts)
            self._database.executemany("REPLACE INTO notes VALUES (?, ?)", notes)

    def changed_elsewhere(self) -> bool:
        """Whether another run has written to it since it was opened."""
        with contextlib.suppress(DamagedError), self._explained():
            return self._data_version() != self._opened_version
        return False

    def _data_version(self) -> int:
        return self._database.execute("PRAGMA data_version").fetchone()[0]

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
            named = "SELECT call FROM cells UNION SELECT record FROM cells EXCEPT SELECT NULL"
            self._database.execute(f"DELETE FROM notes WHERE id NOT IN ({named})")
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

        def execute(statements: Sequence[str]) -> None:
            for statement in statements:
                self._database.execute(statement)

        if pragma("page_count") == 0:
            pragma("auto_vacuum = INCREMENTAL")
        if pragma("application_id") == 0:
            with self._transaction():
                if not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    execute([*_FORMAT_1, *_TO_FORMAT_2])
                    pragma(f"application_id = {_APPLICATION_ID}")
        if pragma("application_id") != _APPLICATION_ID:
            raise CacheError(f"{self.path} is some other program's database")
        if pragma("user_version") == 1 and not (self._migrates and self._is_writable()):
            execute(_AS_FORMAT_2)
            return
        if pragma("user_version") == 1:
            with self._transaction():
                # Another process may have done it while this one waited.
                execute(_TO_FORMAT_2 if pragma("user_version") == 1 else ())
        if (found := pragma("user_version")) != _FORMAT:
            raise CacheError(
                f"{self.path} has format {found}, and this release reads {_FORMAT}: upgrade it"
            )
        # SQLite does not wait for this lock. Whoever holds it is making the same change.
        with contextlib.suppress(sqlite3.OperationalError):
            pragma("journal_mode = WAL")
        pragma("synchronous = NORMAL")
        pragma("cache_size = -65536")

    def _is_writable(self) -> bool:
        return all(
            os.access(p, os.W_OK) for p in (self.path.parent, self.path) if os.path.exists(p)
        )

    def _keep_flushing(self) -> None:
        # On a thread of its own, so that a long cell does not hold back those before it.
        while not self._closing.wait(max(_FLUSH_SECONDS, 10 * self._vetting_seconds)):
            try:
                self.tick()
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
        elif not self._is_writable():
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
    # In another process: closing a file drops every POSIX lock that the closer holds on it,
    # those of its other SQLite connections included.
    program = "import sys; print(open(sys.argv[1], 'rb').read(72)[68:].hex())"
    read = subprocess.run([sys.executable, "-I", "-S", "-c", program, path], capture_output=True)
    return read.stdout.strip() == b"%08x" % _APPLICATION_ID


@contextlib.contextmanager
def opened(folder: str | os.PathLike[str] | None, create: bool = True) -> Iterator[Store | None]:
    """The store for one run, or None if there is to be none or it is damaged."""
    store = None
    if folder is not None and (create or Path(folder, FILE_NAME).expanduser().exists()):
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
