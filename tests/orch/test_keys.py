"""What changes a key, and what does not."""

import dataclasses
import enum
import functools
import importlib
import random
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross import use_backend
from torch_mlu_cross.tensor_orch import Dim, Node

from ..support import run_python

HELPERS = "SHIFT = 1\ndef shift(x):\n    return x + SHIFT\ndef unrelated():\n    return 7\n"
MAIN = '''\
import dataclasses, functools, torch, helpers
from torch_mlu_cross import tensor_orch as orch
SCALE, NAMES = 2, {"a", "b", "c"}
@dataclasses.dataclass
class Model:
    gain: float = 3.0
    def apply(self, x):
        return self.gain * x
@functools.lru_cache
def cached():
    return 4
@torch.no_grad()
def helper(x):
    from late import LATE
    return helpers.shift(x) * SCALE + LATE
def make(offset):
    @orch.define
    def f(x):
        """Words."""
        return Model().apply(helper(x)) + offset + cached() + len(NAMES)
    return f
node = make(5)(torch.arange(3.0))
'''
EDITS = {
    "a helper": ("main", "* SCALE", "/ SCALE", False),
    "a global": ("main", "NAMES = 2", "NAMES = 3", False),
    "a closure value": ("main", "make(5)", "make(6)", False),
    "a method": ("main", "gain * x", "gain + x", False),
    "a field's default": ("main", "3.0\n", "3.5\n", False),
    "a memoised helper": ("main", "return 4", "return 9", False),
    "a helper in another file": ("helpers", "x + SHIFT", "x - SHIFT", False),
    "a global in another file": ("helpers", "= 1", "= 2", False),
    "an import inside a function": ("late", "0", "1", False),
    "a comment": ("main", "def helper(x):", "def helper(x):\n\n    # Why.", True),
    "a docstring": ("main", "Words", "Other words", True),
    "an unrelated function": ("helpers", "7", "8", True),
}


def test_edits_between_real_processes(tmp_path):
    """Each process tries every edit, with another hash seed, and the second must agree."""
    driver = f"""
import importlib, json, pathlib, sys
sys.dont_write_bytecode = True
original = {{"main": {MAIN!r}, "helpers": {HELPERS!r}, "late": "LATE = 0"}}
for name, (file, old, new, _) in {{"nothing": ("main", "", "", True), **{EDITS!r}}}.items():
    for module, text in original.items():
        assert module != file or old in text
        pathlib.Path(module + ".py").write_text(text.replace(old, new) if module == file else text)
        sys.modules.pop(module, None)
    importlib.invalidate_caches()
    node = importlib.import_module("main").node
    result = node.run()
    assert result.tensor.equal(node.function.function(node.inputs["x"])), name
    print(result.hits)
"""
    first, second = (
        run_python(
            "-W", "error::UserWarning", "-c", driver, cwd=tmp_path, env={"PYTHONHASHSEED": s}
        )
        for s in "12"
    )
    assert first.stdout.split() == ["0", *(str(int(edit[-1])) for edit in EDITS.values())]
    assert set(second.stdout.split()) == {"1"}


PRELUDE = """
import dataclasses, functools, operator, sys, torch, edited_helpers as helpers
from torch_mlu_cross import tensor_orch as orch
"""
# Each is read with N as 1, 2 and 1 again. So is `edited_helpers.VALUE`.
INDIRECT = {
    "a module passed on": "def g(m): return m.VALUE\ndef f(): return g(helpers)",
    "a module given to a library": "def f(): return operator.attrgetter('VALUE')(helpers)",
    "a module's dict": "def f(): return helpers.__dict__['VALUE']",
    "an alias passed on": "def f():\n import edited_helpers as h\n return vars(h)",
    "globals()": "def g(): return N\ndef f(): return globals()['g']()",
    "its own module": "def g(): return N\ndef f(): return getattr(sys.modules[__name__], 'g')()",
    "a helper's depends": "g = orch.define(depends=[N])(abs)\ndef f(): return g.function(1)",
    "a dict as depends": "f = orch.define(depends={'version': N})(abs)",
    "a named partial": "f = functools.update_wrapper(functools.partial(abs, N), abs)",
    "a transformed library function": "f = torch.vmap(torch.sum, N)",
    "a function's name": "def gN(): pass\ng = gN\ndef f(): return g.__name__",
    "a metaclass": "class M(type): v = N\nclass A(metaclass=M): pass\ndef f(): return A.v",
    "a field's metadata": (
        "@dataclasses.dataclass\nclass f: x: int = dataclasses.field(metadata={'a': N})"
    ),
    "a used single dispatch": "f = functools.singledispatch(lambda x: N)\nf(1)",
    "a gradient": "w = torch.ones(1, requires_grad=True)\n(N * w).backward()\nf = lambda: w.grad",
    "a tensor's attribute": "w = torch.ones(1)\nw.k = N\nf = lambda: w.k",
    "an annotation": "def f(x: tuple[(int,) * N]): pass",
    "an annotation as text": "A = [int, str][N - 1]\ndef f(x: 'list[A]'): pass",
    "a field's type": "@dataclasses.dataclass\nclass f: x: [int, str][N - 1]",
    "a dunder of a class": "class f: __constants__ = [N]",
    "a dunder class method": "class f: __init_subclass__ = classmethod(lambda cls: N)",
    "a dunder of a function": "def f(): pass\nf.__version__ = N",
    "a docstring that is read": "def g(): 'N'\ndef f(): return g.__doc__",
    "a Numba option": "import numba\nf = numba.njit(fastmath=N == 1)(lambda x: x)",
    "a Numba signature": "import numba\nf = numba.njit('f{}(f8)'.format(4 * N))(lambda x: x)",
    "a Numba ufunc": "import numba\nf = numba.vectorize(['f{}(f8)'.format(4 * N)])(lambda x: x)",
    "a wrapper's option": "import numpy\nf = numpy.vectorize(abs, otypes='if'[N - 1])",
    "state that is not pickled": "class A: __getstate__ = lambda _: 0\na = A()\na.v = N\nf = lambda: a",
    "a slot that is not": "class A: __slots__, __reduce__ = 'v', lambda _: (A, ())\n"
    "a = A()\na.v = N\nf = lambda: a",
    "an array's attribute": "import numpy\nclass A(numpy.ndarray): pass\n"
    "a = numpy.ones(1).view(A)\na.v = N\nf = lambda: a",
    "a dispatching method": "class A:\n g = functools.singledispatchmethod(lambda _, x: 0)\n"
    " g.register(int, lambda _, x: N)\nf = A().g",
    "sets in a cycle": "class A: pass\na, b = A(), A()\na.s, b.s, b.v = {b}, {a}, N\nf = lambda: a",
}


@pytest.mark.parametrize("source", INDIRECT.values(), ids=INDIRECT)
def test_an_edit_is_seen_however_it_is_reached(source, monkeypatch):
    keys = []
    for number in "121":
        for name, text in (("edited_helpers", "VALUE = N"), ("edited", PRELUDE + source)):
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            # The helpers change only where the source itself does not.
            fixed = name == "edited_helpers" and "N" in source
            exec(text.replace("N", "0" if fixed else number), vars(module))
        keys.append(Node(module.f).key)
    assert None not in keys and keys[0] == keys[2] != keys[1]


def test_what_changes_no_result_changes_no_key():
    shuffle, rand = random.shuffle, np.random.rand
    node = Node(lambda: (shuffle([]), rand(0)))
    before = node.key
    shuffle([1, 2, 3]), rand()
    assert before and node.key == before
    nested = "def f():\n def g():\n  '{}'\n return g"
    (exec(nested.format("One."), one := {}), exec(nested.format("Two."), two := {}))
    assert Node(one["f"]).key == Node(two["f"]).key


def test_a_function_that_uses_an_uncached_one_is_not_cached():
    clock = orch.define(cache=False)(lambda: 1)
    with pytest.warns(UserWarning, match="clock is defined with cache=False"):
        assert Node(lambda: clock.function()).key is None


def test_a_declared_folder_is_followed_through_links():
    Path("data").mkdir(), Path("real").mkdir()
    Path("data/link").symlink_to("../real")
    node = orch.define(depends=orch.File("data"))(lambda: 1)().node()
    before = node.key
    Path("real/new").touch()
    assert node.key != before


def key(value):
    found = Node(repr, value).key
    assert found
    return found


@dataclasses.dataclass
class Settings:
    rate: float


class Colour(enum.Enum):
    RED, BLUE = 1, 2


def distinct_values():
    torch.manual_seed(0)
    long, cycle = torch.zeros(100_000), [1]
    cycle.append(cycle)
    complex_one = torch.tensor([1j])
    return [
        *(
            1,
            1.0,
            True,
            "1",
            b"1",
            0.0,
            -0.0,
            None,
            10**5000,
            [1],
            (1,),
            {1},
            {1: 1},
            [[1], 2],
            [[1, 2]],
            cycle,
        ),
        *(torch.tensor([1.00001]), torch.tensor([1.00002]), torch.tensor(1), torch.tensor([1])),
        *(
            long,
            long.index_fill(0, torch.tensor(50_000), 1),
            long.view(2, -1),
            long.int(),
            long.bfloat16(),
        ),
        *(
            complex_one,
            complex_one.conj(),
            torch.eye(2).to_sparse(),
            (2 * torch.eye(2)).to_sparse(),
        ),
        *(np.ones(2), np.ones(2, "f4"), np.float64(1), np.array(["a"]), np.array([None])),
        *(np.ones((1, 2)), np.ones((2, 1))),
        *(
            torch.nn.Linear(2, 2),
            torch.nn.Linear(2, 2),
            torch.nn.ReLU,
            torch.nn.GELU,
            torch.sin,
            torch.cos,
        ),
        *(
            Settings(1),
            Settings(2),
            Colour.RED,
            Colour.BLUE,
            Path("a"),
            torch.float32,
            torch.ops.mlu.cross,
        ),
        *(
            functools.partial(max, 1),
            functools.partial(max, 2),
            lambda: 1,
            lambda: 2,
            "a".upper,
            "b".upper,
        ),
    ]


def test_different_values_have_different_keys_and_equal_ones_the_same():
    keys = [key(value) for value in distinct_values()]
    assert len(set(keys)) == len(keys) and keys == [key(value) for value in distinct_values()]
    assert key(torch.arange(6.0).view(2, 3).T) == key(torch.tensor([[0.0, 3], [1, 4], [2, 5]]))


def test_a_value_changed_after_the_node_was_built_is_seen():
    data = torch.zeros(2)
    node = orch.define(lambda: data.sum())()
    node.run()
    data += 1
    assert node.run().sel() == 2


def test_the_spelling_of_a_call_does_not_matter():
    f = orch.define(lambda a, b: a)
    assert f(1, 2).node().key == f(b=2, a=1).node().key != f(2, 1).node().key
    with pytest.raises(AttributeError, match="immutable"):
        f(1, 2).node()._arguments = ()


def test_without_a_sound_key_it_says_so_and_does_not_cache():
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x

    for _ in range(2):
        with pytest.warns(UserWarning, match="guarded is not cached: lock is a lock"):
            assert orch.define(lambda y: y)(orch.define(guarded)(1)).run().computed == 2
    ignoring = orch.define(ignore="lock")(guarded)
    assert [ignoring(1).run().computed for _ in range(2)] == [1, 0]
    assert [orch.define(cache=False)(lambda: 1)().run().computed for _ in range(2)] == [1, 1]


def test_a_declared_file_is_keyed_by_its_content():
    read = orch.define(lambda path: Path(path).read_text())
    for text, hits in (("a", 0), ("a", 1), ("b", 0)):
        Path("data").write_text(text)
        result = read(Dim("file", [orch.File("data")])).run()
        assert (result.sel(file=orch.File("data")), result.hits) == (text, hits)


def test_settings_that_can_change_a_result_are_in_the_key():
    node, keys = Node(abs, 1), []
    for setting in (
        torch.enable_grad(),
        torch.no_grad(),
        torch.autocast("cpu"),
        use_backend("bangpy-sim"),
    ):
        with setting:
            keys.append(node.key)
    torch.set_default_dtype(torch.float64)
    keys.append(node.key)
    torch.set_default_dtype(torch.float32)
    with use_backend("cpu"):
        assert len(set(keys)) == 5 and node.key == keys[0]


def tables():
    """All differ."""
    base = pandas.DataFrame({"a": [1.0, 2], "b": [3.0, 4], "c": ["x", None]})
    noted, dated = base.copy(), base.assign(c=pandas.to_datetime([0, 1], utc=True))
    noted.attrs["unit"] = "m"
    return [
        *(base, noted, dated, base[["b", "a", "c"]], base.iloc[::-1], base["a"], base["b"]),
        *(base.astype({"a": kind}) for kind in ("f4", "Float64", "category", object)),
        *(base.set_index(names) for names in ("a", ["a", "b"], ["b", "a"])),
        base.assign(a=[5.0, 6]).astype({"a": "category"}),
        base.rename_axis("row"),
        base.assign(c=["x", "y"]),
        dated.assign(c=dated["c"].dt.tz_convert("+01:00")),
    ]


def test_equal_tables_have_one_key_however_they_were_built():
    keys = list(map(key, tables()))
    assert len(set(keys)) == len(keys) and keys == [key(table.copy()) for table in tables()]
    grown = pandas.DataFrame({"a": [1.0, 2]})
    grown["b"], grown["c"] = [3.0, 4], ["x", None]
    grown.describe()
    assert key(grown) == keys[0] == key(pandas.concat([grown[:1], grown[1:]], ignore_index=True))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_equal_sparse_matrices_have_one_key_however_they_were_used(form):
    matrix = scipy.sparse.csr_array(np.eye(3)).asformat(form)
    before = key(matrix)
    matrix.sum(), matrix @ matrix, getattr(matrix, "has_canonical_format", None)
    assert key(matrix) == key(matrix.copy()) == before != key(2 * matrix)


def test_using_a_compiled_function_does_not_change_its_key():
    compiled = importlib.import_module("numba").njit(lambda x: x)
    assert (key(compiled), compiled(1))[0] == key(compiled)


def test_unpickled_state_that_cannot_be_read_has_no_key_unless_it_is_ignored():
    class Reader:
        def __getstate__(self):
            return {}

    reader = Reader()
    reader.lock, reader.rows = threading.Lock(), (row for row in "ab")
    with pytest.warns(UserWarning, match="rows is a generator"):
        assert Node(repr, reader).key is None
    assert Node(orch.define(ignore="rows")(repr), reader).key
    # A type that is only named need not be readable.
    Reader.rows = reader.rows
    exec("def f(x: Reader): pass", names := {"Reader": Reader})
    assert Node(names["f"]).key


def test_an_attribute_that_one_function_ignores_still_counts_for_another():
    class Reader:
        def __getstate__(self):
            return {}

    reader = Reader()
    nodes = [orch.define(ignore="rows")(callable)(reader), orch.define(lambda x: x.rows)(reader)]
    for reader.rows in (1, 2):
        assert orch.Runtime().run(nodes)[1].sel() == reader.rows


@pytest.mark.parametrize("record", ["RECORD", "INSTALLER"])
def test_a_library_on_the_path_is_known_by_its_version(record, monkeypatch):
    for folder, kind in (("installed", "dist"), ("checkout", "egg")):
        info = Path(folder, f"{folder}_lib-1.0.{kind}-info")
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {folder}_lib\nVersion: 1.0\n")
        (info / record).write_text(f"{folder}_lib.py,,\n")
        Path(folder, f"{folder}_lib.py").write_text(
            "import threading\nlock = threading.Lock()\ndef f(): return lock.locked()"
        )
        monkeypatch.syspath_prepend(Path(folder).absolute())
    installed, checkout = (importlib.import_module(f"{x}_lib") for x in ("installed", "checkout"))
    del sys.modules["checkout_lib"]
    assert [orch.define(lambda: installed.f())().run().computed for _ in range(2)] == [1, 0]
    del sys.modules["installed_lib"]
    with pytest.warns(UserWarning, match="lock is a lock"):
        assert Node(checkout.f).key is None


def test_the_users_own_extension_module_is_known_by_its_file(monkeypatch):
    built = Path(importlib.import_module("xxhash._xxhash").__file__)
    monkeypatch.syspath_prepend(Path().absolute())
    copy = Path(shutil.copy(built, "."))
    module = importlib.import_module("_xxhash")
    before = Node(lambda: module.xxh32()).key
    copy.unlink(), copy.write_bytes(b"rebuilt")
    assert before != Node(lambda: module.xxh32()).key
    del sys.modules["_xxhash"]


@orch.define
@functools.singledispatch
def measure(x, scale=1):
    return scale * len(x)


@measure.register
def _(x: int, scale=1):
    return scale * x


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    @orch.define
    def times(self, x):
        return self.gain * x

    @functools.singledispatchmethod
    def size(self, x):
        return self.gain * len(x)

    @size.register
    def _(self, x: int):
        return self.gain * x

    defined_size = orch.define(size)


def test_dispatching_functions_and_methods_can_be_defined(anywhere):
    x, scaler = Dim("x", {"number": 3, "text": "ab"}), Scaler(10)
    nodes = [measure(x=x, scale=10), orch.define(scaler.size)(x), scaler.defined_size(x=x)]
    nodes.append(scaler.times(Dim("x", [3, 2])))
    assert [result.tensor.tolist() for result in anywhere.run(nodes)] == [[30, 20]] * 4
    assert Scaler(1).times(1).node().key != Scaler(2).times(1).node().key
