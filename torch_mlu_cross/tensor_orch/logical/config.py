"""`Config`: YAML whose sections supply the missing arguments of functions."""

import contextlib
import contextvars
import difflib
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import SweepError
from .dim import Dim

_MAX_BYTES = 1 << 22
# Under this a possible dimension keeps the key at which it was written.
_WRITTEN_AT = "<key>"
_entered: contextvars.ContextVar[tuple["Config", ...]] = contextvars.ContextVar(
    "configs", default=()
)
# Of every function that has been defined. A section for one of them is no misspelling.
defined_names: set[str] = set()


class Config:
    """Inside its `with` block, a call takes missing arguments from the section named as its function.

    `{dim: [...]}` declares a value a dimension, named as its key unless it has a `name`. A key that
    is no parameter is an error, and so is, as the block ends, a section that nothing has used.

    Args:
        source: a YAML file, or a dict.
        overrides: such as "train.lr=1e-3", each for a key that exists.
    """

    def __init__(
        self, source: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str] = ()
    ) -> None:
        from omegaconf import DictConfig, OmegaConf

        self._where = "the configuration" if isinstance(source, Mapping) else os.fspath(source)
        if not isinstance(source, Mapping) and os.path.getsize(source) > _MAX_BYTES:
            raise SweepError(f"{source} is larger than the limit of {_MAX_BYTES:,} bytes")
        with self._explained():
            loaded = (
                OmegaConf.create(dict(source))
                if isinstance(source, Mapping)
                else OmegaConf.load(self._where)
            )
            if not isinstance(loaded, DictConfig):
                raise SweepError("the top level must be sections with names")
            anchored = []
            if not isinstance(source, Mapping):
                if not loaded:
                    raise SweepError("the file is empty")
                # Loading leaves no trace of `defaults: &name`, which `*name` refers to.
                text = Path(source).read_text(encoding="utf-8-sig")
                anchored = re.findall(r"^([\w-]+) *: *&", text, re.MULTILINE)
            written = repr(OmegaConf.to_container(loaded))
            OmegaConf.set_struct(loaded, True)
            for override in [overrides] if isinstance(overrides, str) else overrides:
                if "=" not in override:
                    raise SweepError(f"the override {override!r} is not of the form key=value")
                key, _, text = override.partition("=")
                value: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
                OmegaConf.update(loaded, key.strip(), value["value"], merge=False)
            raw = _with_named_dims(OmegaConf.to_container(loaded))
            self._values: Any = OmegaConf.to_container(
                OmegaConf.create(raw), resolve=True, throw_on_missing=True
            )
        self._used = set(re.findall(r"\$\{\s*\.*([\w-]+)", written + repr(raw))).union(anchored)

    def __getitem__(self, key: str) -> Any:
        """The value at a dotted key. One that is declared a dimension is a `Dim`."""
        value = self._values
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                raise SweepError(f"{self._where} has no {key!r}")
            value = value[part]
        self._used.add(key.partition(".")[0])
        return self._as_argument(value)

    def __enter__(self) -> "Config":
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        _entered.set(_entered.get()[:-1])
        if kind is None:
            for name in self._unused():
                raise SweepError(
                    f"{self._where}: {name!r} names no function, and nothing refers to it"
                    + _suggestion(name, defined_names)
                )

    def _unused(self) -> list[str]:
        return [
            str(name)
            for name in self._values
            if name not in self._used and name not in defined_names
        ]

    def _arguments_for(self, function: str, signature: inspect.Signature) -> dict[str, Any]:
        if function not in self._values:
            # Now, and not after a long run with the function's defaults.
            sections = [name for name in self._unused() if isinstance(self._values.get(name), dict)]
            for name in difflib.get_close_matches(function, sections, 1, 0.8):
                if self._values[name].keys() <= signature.parameters.keys():
                    raise SweepError(
                        f"{self._where}: {name!r} names no function; did you mean {function!r}?"
                    )
        section = self._values.get(function) or {}
        if not isinstance(section, dict):
            raise SweepError(f"{self._where}: the section {function!r} must have keys and values")
        section = _unmarked(section)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            for key in section:
                if key not in signature.parameters:
                    hint = _suggestion(str(key), signature.parameters)
                    raise SweepError(f"{self._where}: {function} has no parameter {key!r}{hint}")
        return {key: self._as_argument(value) for key, value in section.items()}

    def _as_argument(self, value: Any) -> Any:
        if _is_dim(value):
            for key in value.keys() - {"dim", "name", _WRITTEN_AT}:
                raise SweepError(f"{self._where}: a dimension has dim and name, and no {key!r}")
            return Dim(value.get("name", value.get(_WRITTEN_AT)), _unmarked(value["dim"]))
        return (
            {k: self._as_argument(v) for k, v in _unmarked(value).items()}
            if isinstance(value, dict)
            else value
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from omegaconf.errors import OmegaConfBaseException
        from yaml import YAMLError

        try:
            yield
        except (OmegaConfBaseException, YAMLError, ValueError, RecursionError) as error:
            line, mark = "", getattr(error, "problem_mark", None)
            if mark and mark.name == os.path.abspath(self._where):
                # The parser does not show a tab or a no-break space, and neither does an editor.
                lines = Path(self._where).read_text(encoding="utf-8-sig").split("\n")
                line = "".join(f": {text!r}" for text in lines[mark.line : mark.line + 1])
            raise SweepError(f"{self._where}: {error}{line}") from None


def arguments_for(function: str, signature: inspect.Signature) -> dict[str, Any]:
    """From the configurations in force, the innermost having the last word."""
    return {
        k: v
        for config in _entered.get()
        for k, v in config._arguments_for(function, signature).items()
    }


def _is_dim(value: Any) -> bool:
    # `dim: 3` is an ordinary argument, and a common one.
    return isinstance(value, dict) and isinstance(value.get("dim"), list | dict)


def _with_named_dims(value: Any, key: Any = None) -> Any:
    """Named before references are resolved, so that each use of one dimension has the same name."""
    if not isinstance(value, dict):
        return value
    declared = _is_dim(value) or (value.keys() == {"dim"} and str(value["dim"]).startswith("${"))
    if declared and key is not None:
        # As a section, it may turn out to give a parameter called dim, and others.
        return {_WRITTEN_AT: str(key), **_with_named_dims(value)}
    return {name: _with_named_dims(item, name) for name, item in value.items()}


def _unmarked(value: Any) -> Any:
    return (
        {k: v for k, v in value.items() if k != _WRITTEN_AT} if isinstance(value, dict) else value
    )


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(
        f"; did you mean {match!r}?" for match in difflib.get_close_matches(name, list(known), 1)
    )
