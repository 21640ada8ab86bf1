"""The one home of Numba's private names.

Without `cgutils` or `AttributeTemplate` this module does not import, and the error names it. Without
any of the others code is compiled in each process or more slowly, or float16 is left to torch.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

__all__ = [
    "AttributeTemplate",
    "c_function",
    "cgutils",
    "disk_cache",
    "ignoring_literals",
    "link_only_options",
    "set_cache",
    "target_features",
]

# What a missing module, class or attribute raises, or a changed signature.
_CHANGED = (ImportError, AttributeError, TypeError)


def target_features() -> list[str]:
    """The processor features that Numba compiles for, as in `+f16c`. Empty if unknown."""
    with contextlib.suppress(*_CHANGED):
        from numba.core.registry import cpu_target

        return cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return []


def c_function(
    function: Any, signature: Any, prepare: Callable[[Any], None], **options: Any
) -> Any:
    """As `numba.cfunc`, but calls `prepare` on the result before it is compiled."""
    try:
        from numba.core.ccallback import CFunc

        compiled = CFunc(function, (signature.args, signature.return_type), {}, options)
    except _CHANGED:
        return numba.cfunc(signature, **options)(function)
    prepare(compiled)
    compiled.compile()
    return compiled


def link_only_options() -> dict[str, Any]:
    """Options of `njit` for a function that only other compiled functions call.

    Numba optimises each function and makes machine code of it, with a copy of all that it calls. So
    a helper five calls deep gets that done five times, and only the last is ever run.
    """
    try:
        from llvmlite.binding import parse_assembly
        from numba.core.codegen import JITCodeLibrary
        from numba.core.compiler import Compiler
    except _CHANGED:
        return {}

    class Library(JITCodeLibrary):
        _final_module: Any

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            # Numba writes to each function's environment variable, so those must be in memory.
            whole = self._final_module
            own = [str(x) for x in whole.global_variables if "NumbaEnv" in x.name]
            self._final_module = parse_assembly("\n".join(own))
            super()._finalize_final_module()
            self._loaded, self._final_module = self._final_module, whole

    class LinkOnly(Compiler):
        def __init__(self, typing: Any, target: Any, _: Any, *others: Any) -> None:
            super().__init__(typing, target, Library(target.codegen(), "helper"), *others)

    return {"pipeline_class": LinkOnly}


def ignoring_literals(dispatcher: Any) -> Any:
    """Numba would compile it anew for each constant that a compiled caller passes."""
    with contextlib.suppress(*_CHANGED):
        template_for, plain = dispatcher.get_call_template, numba.types.unliteral
        dispatcher.get_call_template = lambda args, kws: template_for([*map(plain, args)], kws)
    return dispatcher


def disk_cache(function: Any, wrap_store: Callable[[Any], Any]) -> Any:
    """Numba's disk cache for `function`, or None if there can be none.

    `wrap_store` receives and replaces the object that has `load(key)` and `save(key, data)`.
    """
    # A RuntimeError says that no folder can be written, as in a locked container.
    with contextlib.suppress(RuntimeError, *_CHANGED):
        from numba.core.caching import CompileResultCacheImpl, FunctionCache

        class Places(CompileResultCacheImpl):
            # The package's own folder comes last. pip leaves cached files there when it uninstalls,
            # and what is left then imports as an empty package that hides an editable install.
            _locator_classes = sorted(
                CompileResultCacheImpl._locator_classes, key=lambda kind: "InTree" in kind.__name__
            )

        class Disk(FunctionCache):
            _impl_class = Places

        disk = Disk(function)
        disk._cache_file = wrap_store(disk._cache_file)
        return disk
    return None


def set_cache(compilable: Any, cache: Any) -> None:
    """Give a dispatcher or C function an object with `load_overload` and `save_overload`."""
    compilable._cache = cache
