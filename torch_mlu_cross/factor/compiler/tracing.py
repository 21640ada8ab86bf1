"""Runs a torch function on examples, and follows each number through it as a scalar expression.

Expressions are kept by storage and not by tensor, so views and writes through them need no rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import _torch_internals as internals
from ..._torch_internals import storage_identity, writes_to_an_argument
from . import arrays, elementwise, indexing
from .arrays import each
from .expressions import Expressions, NotCompilable, Scalar
from .outside import Place, Prologue, copy_of, map_leaves, tensors_in

# Beyond this many operations LLVM takes seconds over the derivatives, and torch does as well.
_MOST_OPERATIONS = 6000
DTYPES = (torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
# Operators that only move entries, with their arguments that hold values and not indices.
_MOVES = {
    **dict.fromkeys(("clone", "cat", "stack", "flip", "roll", "repeat", "tril", "triu"), (0,)),
    **dict.fromkeys(("diag_embed", "block_diag", "diagonal_copy", "take"), (0,)),
    **dict.fromkeys(indexing.RULES, (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "constant_pad_nd"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}
# These can put a fraction into a tensor of integers, which cuts it off.
_TRUNCATING = {"pow", "masked_fill", "slice_scatter", "select_scatter", "diagonal_scatter"}
# These read the shape of their first argument, and none of its values.
_MAKERS = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")} | {
    f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")
}
# Calls that take values out of a tensor, or change its gradient, unseen by the dispatcher.
_ESCAPES = {
    *(getattr(Tensor, name) for name in ("tolist", "numpy", "data_ptr", "untyped_storage")),
    *(getattr(Tensor, name) for name in ("register_hook", "apply_", "map_", "storage")),
    *(getattr(Tensor, f"__{name}__") for name in ("array", "dlpack", "deepcopy", "reduce_ex")),
    *(getattr(Tensor, f"__{name}__") for name in ("float", "int", "index", "repr", "format")),
    *(getattr(Tensor, name).__get__ for name in ("data", "grad")),
    *(owner.detach_ for owner in (Tensor, torch)),
    Tensor.data.__set__,  # type: ignore[attr-defined]
}
# These do so to the tensors in a list.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_SPLITTERS = {torch.tensor_split, Tensor.tensor_split}


class Trace(NamedTuple):
    """
    Attributes:
        inputs, outputs: an array of scalars for each tensor. Input k reads the array k, and the
            prologue's tables are the arrays that follow.
        tables: the dtype of each of those.
        captured: the tensors that the function took from outside.
        is_complete: it learnt nothing from those that the prologue would not notice.
    """

    table: Expressions
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    tables: list[torch.dtype]
    prologue: Prologue
    captured: list[Tensor]
    is_complete: bool


def trace(function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> Trace:
    """Raises `NotCompilable`, also for the function's own errors, which torch will then raise."""
    if lack := internals.missing("DispatchMode"):
        raise NotCompilable(f"it cannot be traced, as {lack}")
    with torch.inference_mode(False), torch.enable_grad():
        given = [x.detach().clone(memory_format=torch.contiguous_format) for x in examples]
        tracer = _Tracer(given)
        try:
            with _Escapes(tracer), tracer:
                results = function(*given)
        except Exception as error:
            raise tracer.refusal or NotCompilable(f"it raised {error!r}") from error
        if tracer.refusal:
            # The function has caught it.
            raise tracer.refusal
        outputs = [tracer.read(result) for result in results]
    outside = tracer.tables, tracer.prologue, tracer.captured, tracer.is_complete
    return Trace(tracer.table, tracer.inputs, outputs, *outside)


class _Tracer(internals.dispatch_mode()):  # type: ignore[misc]
    """Sorts storages by what their values depend on.

    One is traced if that is the inputs. It is outside if that is captured tensors alone, and derived
    too if the function made it. Otherwise it is constant. Only traced ones have expressions.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.table, self.prologue = Expressions(_MOST_OPERATIONS), Prologue()
        self.captured: list[Tensor] = []
        self.tables: list[torch.dtype] = []
        self.refusal: NotCompilable | None = None
        self.is_complete, self.is_busy = True, False
        # Identities are unique only among what is alive.
        self._alive: list[Tensor] = list(inputs)
        self._traced: dict[int, np.ndarray] = {}
        self._constant: set[int] = set()
        self._derived: set[int] = set()
        self._frozen: set[int] = set()
        self._places: dict[int, int] = {}
        self.inputs = [self._loaded(x, number) for number, x in enumerate(inputs)]
        for x, scalars in zip(inputs, self.inputs, strict=True):
            self._write(x, scalars)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_busy = True
        try:
            result = self._call(op, args, kwargs or {})
            self._alive += tensors_in(result)
            return result
        except NotCompilable as refusal:
            self.refusal = refusal
            raise
        finally:
            self.is_busy = False

    def escape(self, tensor: Tensor, how: str) -> None:
        """The function is about to use a tensor in a way that cannot be followed."""
        try:
            storage = storage_identity(tensor)
        except RuntimeError:  # Under `vmap` a tensor that depends on the inputs has no storage.
            storage = None
        if storage is None or storage in self._traced:
            self.refusal = NotCompilable(f"it uses {how} on a value that depends on its arguments")
            raise self.refusal
        self.is_complete &= storage in self._constant

    def read(self, tensor: Tensor) -> np.ndarray:
        _require_plain(tensor)
        storage = storage_identity(tensor)
        if storage in self._traced:
            scalars = self._traced[storage][_positions(tensor), ...]
            if None in scalars:
                raise NotCompilable("it uses the factors of a decomposition")
            return scalars
        if storage in self._constant:
            self.table.reserve(tensor.numel())
            return each(self.table.of, tensor.detach().double().numpy())
        return self._loaded(tensor, self._as_table(tensor))

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place = op.overloadpacket.__name__, writes_to_an_argument(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotCompilable(f"it draws random numbers, in {name}")
        if op.namespace != "aten" and (op.namespace, name) != ("mlu", "cross"):
            raise NotCompilable(f"it calls {op}, which is not one of torch's own operators")
        if in_place and not name.endswith("_"):
            raise NotCompilable(f"it calls {name} with out=")
        read = [] if name in _MAKERS or name == "lift_fresh" else tensors_in((args, kwargs))
        storages = {storage_identity(tensor) for tensor in read}
        if in_place:
            self._require_writable(args[0])
        if not storages.isdisjoint(self._traced):
            return self._traced_call(op, name, args, kwargs, in_place)
        if storages <= self._constant:
            result = op(*args, **kwargs)
            self._constant.update(map(storage_identity, tensors_in(result)))
            return result
        if in_place and storage_identity(args[0]) in self._constant:
            return self._traced_call(op, name, args, kwargs, in_place)
        return self._outside_call(op, args, kwargs)

    def _outside_call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def recorded(tensor: Tensor) -> Tensor | Place:
            is_constant = storage_identity(tensor) in self._constant
            return tensor.detach().clone() if is_constant else Place(self._place(tensor))

        recorded_args, recorded_kwargs = map_leaves(recorded, (args, kwargs))
        before = {storage_identity(tensor) for tensor in tensors_in((args, kwargs))}
        result = op(*args, **kwargs)
        tensors = tensors_in(result)
        self._derived.update({storage_identity(tensor) for tensor in tensors} - before)
        places = [self._places.setdefault(id(x), len(self._places)) for x in tensors]
        if any(tensor.requires_grad for tensor in self.captured):
            _require_gradients()
        self.prologue.record(op, recorded_args, recorded_kwargs, result, places)
        return result

    def _traced_call(self, op: Any, name: str, args: Any, kwargs: Any, in_place: bool) -> Any:
        _require_gradients()
        if name == "detach":
            # A copy, as a view would share the expressions. Neither may change after that.
            result = args[0].clone()
            self._write(result, each(Scalar.detach, self.read(args[0])))
            self._frozen.update(map(storage_identity, (args[0], result)))
            return result
        if name == "_local_scalar_dense":
            raise NotCompilable("it reads a number that depends on its arguments into Python")
        is_view = op.is_view or name in ("_unsafe_view", "squeeze_", "unsqueeze_", "transpose_")
        if name == "_linalg_check_errors" or (is_view and op is not torch.ops.aten.view.dtype):
            return op(*args, **kwargs)
        if in_place and storage_identity(args[0]) not in self._constant | self._traced.keys():
            raise NotCompilable("it writes its arguments into a tensor from outside")

        found = self._scalars(op, name.removesuffix("_") if in_place else name, args, kwargs)
        if in_place:
            self._make_traced(args[0])
        result = op(*args, **kwargs)
        results = tensors_in(result)
        if name.removesuffix("_") in _TRUNCATING and not result.is_floating_point():
            found = _cast(found, result.dtype)
        for tensor, scalars in zip(results, found if len(results) > 1 else [found], strict=True):
            self._write(tensor, self._in_dtype(scalars, tensor, exact=name in _MOVES))
        return result

    def _scalars(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operator, before it is given its shape and dtype."""
        if name in _MOVES:
            return self._moved(op, name, args, kwargs)
        if name in ("_to_copy", "copy", "fill", "zero"):
            source = args[0] if name == "_to_copy" else (*args, 0)[1]
            dtype = kwargs.get("dtype") or args[0].dtype
            return np.broadcast_to(self._converted(source, dtype), args[0].shape)
        if name in arrays.RULES:
            first = self._converted(args[0], kwargs.get("dtype") or args[0].dtype)
            return arrays.RULES[name](first, *map_leaves(self.read, args[1:]), **kwargs)
        tensors = tensors_in(args)
        if all(tensor.dtype == torch.bool for tensor in tensors):
            name = name.replace("bitwise", "logical")
        if name not in elementwise.RULES:
            raise NotCompilable(f"it calls {op}, for which the compiler has no rule")
        self.table.reserve(math.prod(np.broadcast_shapes(*(x.shape for x in tensors))))
        # torch rounds a plain number to the tensors' dtype, which matters in a comparison.
        floats = {x.dtype for x in tensors if x.is_floating_point()}
        dtype = torch.float32 if floats == {torch.float32} else torch.float64
        operands = [
            self.read(x) if isinstance(x, Tensor) else x if x is None else self._converted(x, dtype)
            for x in args
        ]
        return each(lambda *scalars: elementwise.RULES[name](*scalars, **kwargs), *operands)

    def _moved(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch moves the numbers of the expressions, where it would have moved their values."""
        indices = tensors_in([x for at, x in enumerate(args) if at not in _MOVES[name]])
        if any(storage_identity(index) not in self._constant for index in indices):
            return self._looked_up(name, args, kwargs, indices)
        if "reduce" in kwargs or (name == "index_put" and any(args[3:])):
            raise NotCompilable(f"it calls {name} to accumulate")
        # The places that an operator fills by itself get a 0.
        palette = [self.table.of(0)]

        def numbered(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [numbered(item) for item in value]
            first = len(palette)
            if not isinstance(value, Tensor):
                palette.append(self._converted(value, args[0].dtype).item())
                return first
            palette.extend(self.read(value).flat)
            return torch.arange(first, len(palette), device="cpu").view(value.shape)

        numbers = [numbered(x) if at in _MOVES[name] else x for at, x in enumerate(args)]
        return np.array(palette)[op(*numbers, **kwargs).numpy(), ...]

    def _looked_up(self, name: str, args: Any, kwargs: Any, indices: list[Tensor]) -> np.ndarray:
        source, shape = args[0], tuple(args[0].shape)
        has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
        if name not in indexing.RULES or has_mask:
            raise NotCompilable(f"it calls {name} with a mask or an index that is computed")
        at = indexing.RULES[name](shape, *map_leaves(self.read, args[1:]), **kwargs)
        if storage_identity(source) in self._traced:
            return indexing.selected(self.read(source), at)
        array, table = self._as_table(source), self.table
        entries = indexing.entries(shape, at)
        return each(lambda entry: table.lookup(array, table.of(entry)), entries)

    def _converted(self, value: Any, dtype: torch.dtype) -> np.ndarray:
        """A tensor or a number, with the values that it has in a dtype."""
        is_tensor = isinstance(value, Tensor)
        scalars = self.read(value) if is_tensor else np.asarray(self.table.of(value))
        return scalars if is_tensor and value.dtype == dtype else _cast(scalars, dtype)

    def _in_dtype(self, scalars: Any, tensor: Tensor, exact: bool = False) -> np.ndarray:
        """Integers are computed as floats, so they must stay where both are exact."""
        _require_plain(tensor)
        if scalars is None:
            return np.full(tensor.shape, None)
        scalars = each(self.table.of, scalars).reshape(tensor.shape)
        if tensor.dtype == torch.bool:
            return each(Scalar.truth, scalars)
        if not tensor.is_floating_point() and not exact:
            limits = torch.iinfo(tensor.dtype)
            low, high = max(limits.min, 1 - 2**53), min(limits.max, 2**53 - 1)
            for x in scalars.flat:
                self.table.require((x >= low) & (x <= high))
            # No integer is -0.
            return each(lambda x: x + 0, scalars)
        return scalars

    def _loaded(self, tensor: Tensor, array: int) -> np.ndarray:
        self.table.reserve(tensor.numel())
        entries = [self.table.input(array, entry) for entry in range(tensor.numel())]
        return self._in_dtype(np.array(entries, object), tensor)

    def _write(self, tensor: Tensor, scalars: np.ndarray) -> None:
        storage = storage_identity(tensor)
        if storage not in self._traced:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._traced[storage] = np.full(length, None)
        self._traced[storage][_positions(tensor).ravel()] = scalars.ravel()

    def _make_traced(self, tensor: Tensor) -> None:
        """For a write into a constant, whose other entries stay what they are."""
        storage = storage_identity(tensor)
        if storage in self._constant:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._traced[storage] = self.read(tensor.as_strided((length,), (1,), 0))
            self._constant.remove(storage)

    def _require_writable(self, tensor: Tensor) -> None:
        storage = storage_identity(tensor)
        if storage in self._frozen:
            raise NotCompilable("it writes to a tensor that is also used detached, or as a table")
        if not any(storage in own for own in (self._traced, self._constant, self._derived)):
            raise NotCompilable("it writes to a tensor from outside")

    def _place(self, tensor: Tensor) -> int:
        """Of an outside tensor. One that has none yet is captured."""
        if id(tensor) not in self._places:
            if storage_identity(tensor) in self._derived:
                raise NotCompilable("it makes a view in a way that cannot be followed")
            self._places[id(tensor)] = len(self._places)
            self.prologue.captured.append(self._places[id(tensor)])
            self.captured.append(tensor)
        return self._places[id(tensor)]

    def _as_table(self, tensor: Tensor) -> int:
        """The array as which compiled code reads an outside or a constant tensor."""
        _require_plain(tensor)
        self._frozen.add(storage_identity(tensor))
        if storage_identity(tensor) in self._constant and id(tensor) not in self._places:
            place = self._places[id(tensor)] = len(self._places)
            self.prologue.record(copy_of, [tensor.detach().clone()], {}, tensor, [place])
        place, tables = self._place(tensor), self.prologue.tables
        if place not in tables:
            tables.append(place)
            self.tables.append(tensor.dtype)
        return len(self.inputs) + tables.index(place)


class _Escapes(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._tracer.is_busy:
            for tensor in tensors_in(_escaping(func, [*args, *(kwargs or {}).values()])):
                self._tracer.escape(tensor, _name_of(func))
        return func(*args, **(kwargs or {}))


def _name_of(function: Any) -> str:
    is_property = function.__name__ in ("__get__", "__set__")
    return (function.__self__ if is_property else function).__name__


def _escaping(function: Any, args: list[Any]) -> Any:
    if function in _ESCAPES:
        return args
    if function in _SPLITTERS:
        return args[1:]
    if function in _INDEXERS:
        args = list(args[1]) if isinstance(args[1], tuple) else args[1:2]
    elif function not in _FROM_LISTS:
        return None
    return [x for x in args if isinstance(x, list | tuple)]


def _cast(scalars: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    if dtype == torch.float64:
        return scalars
    if dtype == torch.bool:
        return each(Scalar.truth, scalars)
    return each(lambda x: x.call("to_float32" if dtype.is_floating_point else "trunc"), scalars)


def _require_gradients() -> None:
    # The `forward` of an `autograd.Function` runs with them off too.
    if not torch.is_grad_enabled():
        raise NotCompilable("it switches gradients off, or uses an autograd.Function")


def _require_plain(tensor: Tensor) -> None:
    if tensor.dtype not in DTYPES:
        raise NotCompilable(f"it computes in {tensor.dtype}")
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_neg()
    if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
        raise NotCompilable("it uses a tensor that is not a plain one on the CPU")


def _positions(tensor: Tensor) -> np.ndarray:
    """Where each entry is in the storage."""
    positions = np.full(tensor.shape, tensor.storage_offset())
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1:
            positions += (stride * np.arange(size)).reshape(-1, *[1] * (tensor.dim() - axis - 1))
    return positions
