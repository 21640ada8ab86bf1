"""Code that is found only at run time is recorded, and checked on a hit."""

import cProfile
import importlib
import os
import pkgutil
import runpy
import shutil
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim
from torch_mlu_cross.tensor_orch.physical import files

pytestmark = pytest.mark.filterwarnings("error:.*not cached")


def forget():
    """As in a new process."""
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget()


def write(**modules):
    for name, text in modules.items():
        path = Path(name.replace("__", "/") + ".py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    importlib.invalidate_caches()


@orch.define
def target(name):
    found = pkgutil.resolve_name(name)
    return found() if callable(found) else found


def in_lib():
    sys.path.insert(0, "lib")
    try:
        import own_hidden
    finally:
        sys.path.remove("lib")
    return own_hidden.net()


def on_a_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(pkgutil.resolve_name("own_a.VALUE")))
    thread.start(), thread.join()
    return found[0]


def by_hydra():
    return pytest.importorskip("hydra.utils").instantiate({"_target_": "own_a.net"})


def without_a_profiler():
    sys.setprofile(None)
    return pkgutil.resolve_name("own_a.net")()


NET = "def net(): return N"
# Each has the modules, and the node that is N.
WAYS = {
    "a target": ({"own_a": NET}, lambda: target("own_a.net")),
    "Hydra": ({"own_a": NET}, orch.define(by_hydra)),
    "a constant": ({"own_a": "VALUE = N"}, lambda: target("own_a.VALUE")),
    "in a package": ({"own_p__models": NET}, lambda: target("own_p.models.net")),
    "what it imports": (
        {"own_a": "from own_b import VALUE\ndef net(): return VALUE", "own_b": "VALUE = N"},
        lambda: target("own_a.net"),
    ),
    "an extended path": ({"lib__own_hidden": NET}, orch.define(in_lib)),
    "a file that is run": (
        {"own_a": NET},
        orch.define(lambda: runpy.run_path("own_a.py")["net"]()),
    ),
    "eval": ({"own_a": NET}, orch.define(lambda: eval("__import__('own_a').net()"))),
    "a thread": ({"own_a": "VALUE = N"}, orch.define(on_a_thread)),
    "no profiler": ({"own_a": NET}, orch.define(without_a_profiler)),
    "an inner sweep": ({"own_a": NET}, orch.define(lambda: target("own_a.net").run().sel())),
    "a vectorised cell": (
        {"own_a": NET},
        lambda: orch.define(vectorize=True)(lambda x: x * pkgutil.resolve_name("own_a.net")())(
            Dim("x", [1])
        ).sel(x=1),
    ),
}


@pytest.mark.parametrize("imported", [False, True], ids=["by the cell", "before"])
@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_a_miss_for_the_cell_and_those_after(way, imported):
    modules, node = WAYS[way]
    for value, remark, computed in [(2, "", 2), (2, "  # Why.", 0), (30, "", 2), (30, "", 0)]:
        forget()
        write(**{name: text.replace("N", f"{value}{remark}") for name, text in modules.items()})
        for name in modules if imported and way != "an extended path" else ():
            importlib.import_module(name.replace("__", "."))
        result = orch.define(abs)(node()).run()
        assert (result.sel(), result.computed) == (value, computed)


def test_a_cell_records_a_module_that_an_earlier_cell_imported():
    node = target(Dim("name", ["own_a.one", "own_a.two", "own_c.net"]))
    write(own_c="def net(): return 0", own_a="from own_b import *")
    for value, computed in [(2, 3), (30, 2)]:
        forget()
        write(own_b=f"one = two = {value}")
        assert node.sel(name="own_a.two").finished().hits == 0
        result = node.run()
        assert (result.tensor.tolist(), result.computed) == ([value, value, 0], computed)


def test_of_an_imported_module_only_what_was_used_counts_and_as_it_is_in_memory():
    write(own_a="SCALE = 1\ndef net(): return SCALE\ndef other(): return 0")
    module, node = importlib.import_module("own_a"), target("own_a.net")
    node.run()
    assert type(module) is types.ModuleType
    module.other = None
    assert node.run().computed == 0
    module.SCALE = 5
    assert node.dry_run().cells[0].reason == "own_a.net, which it used, changed"
    assert node.run().sel() == 5
    forget()
    assert node.run().sel() == 1


def test_a_module_that_a_cell_imported_and_the_program_then_changed_is_not_known_by_its_file():
    write(own_a="SCALE = 1\ndef net(): return SCALE")
    node = target("own_a.net")
    node.run()
    sys.modules["own_a"].SCALE = 5
    assert [(result.sel(), result.computed) for result in (node.run(), node.run())] == [
        (5, 1),
        (5, 0),
    ]
    forget()
    assert node.run().sel() == 1


def test_a_module_of_the_same_name_that_comes_first_on_the_path(monkeypatch):
    write(own_a="VALUE = 1", other__own_a="VALUE = 2")
    assert target("own_a.VALUE").run().sel() == 1
    forget()
    monkeypatch.syspath_prepend("other")
    assert target("own_a.VALUE").run().sel() == 2


def test_a_module_edited_while_its_cell_runs():
    write(own_a="import pathlib\npathlib.Path(__file__).write_text('VALUE = 2')\nVALUE = 1")
    assert target("own_a.VALUE").run().sel() == 1
    forget()
    assert target("own_a.VALUE").run().sel() == 2


def test_a_project_is_moved_with_its_cache(tmp_path, monkeypatch):
    write(lib__own_hidden="def net(): return 2")
    orch.define(in_lib)().run()
    forget()
    for part in ("lib", ".cache"):
        shutil.move(part, tmp_path / "moved" / part)
    monkeypatch.chdir("moved")
    assert orch.define(in_lib)().run().hits == 1


OP = """
import torch
library = torch.library.Library("own_ops", "FRAGMENT")
library.define("scale(Tensor x) -> Tensor")
"""
REGISTRATIONS = {
    "a function": "def scale(x): return N * x\nlibrary.impl('scale', scale, 'CPU')",
    "a global": "K = N\ndef scale(x): return K * x\nlibrary.impl('scale', scale, 'CPU')",
    "no name": "@torch.library.impl(library, 'scale', 'CPU')\ndef _(x): return N * x\ndel _",
    "a lambda": "library.impl('scale', lambda x: N * x, 'CPU')",
    "a closure": "def make(k):\n def f(x): return k * x\n return f\nlibrary.impl('scale', make(N), 'CPU')",
    "a choice": "def f2(x): return 2 * x\ndef f30(x): return 30 * x\nlibrary.impl('scale', fN, 'CPU')",
}


@pytest.mark.parametrize("registration", REGISTRATIONS.values(), ids=REGISTRATIONS)
def test_a_users_own_op(registration):
    node = orch.define(lambda: torch.ops.own_ops.scale(torch.ones(())))()
    for value, more, computed in [(2, "", 1), (2, "\nunrelated = 1", 0), (30, "", 1)]:
        forget()
        write(own_ops=OP + registration.replace("N", str(value)) + more)
        library = importlib.import_module("own_ops").library
        try:
            result = node.run()
        finally:
            library._destroy()
        assert (result.sel(), result.computed) == (value, computed)


def test_a_custom_op_by_its_name_and_as_an_object():
    source = """import torch
@torch.library.custom_op("own_ops::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor: return x + {}
def named(): return torch.ops.own_ops.shift(torch.zeros(()))
def direct(): return shift(torch.zeros(()))"""
    for value, computed in [(2, 2), (2, 0), (30, 2)]:
        forget()
        write(own_ops=source.format(value))
        ops = importlib.import_module("own_ops")
        results = orch.Runtime().run([orch.define(ops.named)(), orch.define(ops.direct)()])
        assert [(x.sel(), x.computed) for x in results] == [(value, computed)] * 2


def test_a_registry_that_an_import_fills():
    write(
        own_registry="import importlib\nVALUES = {}\n"
        "def get(name):\n importlib.import_module('own_plugin')\n return VALUES[name]"
    )
    for value, computed in [(2, 2), (2, 0), (30, 2)]:
        forget()
        write(own_plugin=f"import own_registry\nown_registry.VALUES.update(a={value}, b={value})")
        node = orch.define(importlib.import_module("own_registry").get)(Dim("name", ["a", "b"]))
        result = node.run()
        assert (result.tensor.tolist(), result.computed) == ([value] * 2, computed)


def test_a_registry_that_a_decorator_fills():
    write(own_registry="ALL = {}\ndef register(f): ALL[f.__name__] = f")

    @orch.define
    def build(name):
        importlib.import_module(f"own_{name[0]}")
        return sys.modules["own_registry"].ALL[name]()

    for value, computed in [(2, 3), (2, 0), (30, 2)]:
        forget()
        model = "from own_registry import register\n@register\ndef {}(): return {}\n".format
        write(own_a=model("a", value) + model("aa", value), own_b=model("b", 0))
        importlib.import_module("own_registry")
        result = build(Dim("name", ["b", "a", "aa"])).run()
        assert (result.tensor.tolist(), result.computed) == ([0, value, value], computed)


def test_a_class_that_a_cell_finds_and_only_the_next_one_runs():
    find = orch.define(lambda: types.SimpleNamespace.__subclasses__()[-1]())
    node = orch.define(lambda model: model.net())(find())
    for value in (2, 30):
        forget()
        write(own_a=f"import types\nclass A(types.SimpleNamespace):\n def net(_): return {value}")
        importlib.import_module("own_a")
        assert node.run().sel() == value


def test_without_a_sound_record_it_says_so_and_does_not_cache():
    write(own_a="import threading\nlock = threading.Lock()\ndef net(): return lock.locked()")
    importlib.import_module("own_a")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"it uses own_a\.net, where lock is a lock"):
            assert orch.define(int)(target("own_a.net")).run().computed == 2
    ignoring = orch.define(ignore="lock")(target.function)("own_a.net")
    assert [ignoring.run().computed for _ in range(2)] == [1, 0]


def test_cells_that_change_a_value_which_they_found_are_not_cached():
    write(own_a="SCALE = [1]\ndef net():\n SCALE[0] *= 2\n return SCALE[0]")
    node = orch.define(lambda k: pkgutil.resolve_name("own_a.net")())(Dim("k", [0, 1]))
    with pytest.warns(UserWarning, match="the value SCALE changed while its cells ran"):
        node.run()
    forget()
    assert node.sel(k=1).dry_run().hits == 0


def test_a_file_that_a_module_declares_counts_where_that_is_not_imported():
    write(
        own_a="import pathlib\nfrom torch_mlu_cross.tensor_orch import File\n"
        "DATA = File('data')\ndef net(): return pathlib.Path(DATA).read_text()"
    )
    for text, computed in [("a", 1), ("a", 0), ("b", 1)]:
        forget()
        Path("data").write_text(text)
        assert ((result := target("own_a.net").run()).sel(), result.computed) == (text, computed)


def test_an_ignored_helper_is_not_recorded():
    for value, computed in [(2, 1), (30, 0)]:
        forget()
        write(own_a=f"def log(): return {value}\ndef net(): return log() * 0")
        node = orch.define(ignore="log")(importlib.import_module("own_a").net)()
        assert node.run().computed == computed


def test_the_users_own_profiler_goes_on():
    with cProfile.Profile() as profile:
        orch.define(forget)().run()
    assert forget.__code__ in [entry.code for entry in profile.getstats()]


def test_a_file_that_a_cell_returns_is_checked_for_those_after():
    node = orch.define(lambda file: Path(file).read_text())(orch.define(lambda: orch.File("x"))())
    for text, computed in [("a", 2), ("a", 0), ("b", 2)]:
        Path("x").write_text(text)
        assert ((result := node.run()).sel(), result.computed) == (text, computed)


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_changes_during_a_run(restored):
    @orch.define
    def read(path, i):
        edit = i == 1 and os.path.exists("edit")
        Path(path).write_text("2") if edit else None
        found = int(Path(path).read_text())
        Path(path).write_text("1") if edit and restored else None
        return found

    node = orch.define(abs)(read(orch.File("data"), Dim("i", range(3))))
    Path("data").write_text("1"), Path("edit").touch(), os.utime("data", (0, 0))
    with pytest.warns(UserWarning, match="data changed during the run"):
        node.run()
    Path("data").write_text("1"), Path("edit").unlink()
    assert node.run().tensor.tolist() == [1, 1, 1]


def test_an_edit_that_a_coarse_clock_does_not_stamp(monkeypatch):
    Path("data").write_text("1")
    stamps = files._stamps(Path("data"))
    monkeypatch.setattr(files, "_stamps", lambda path: stamps)
    monkeypatch.setattr(files, "_STAMP_SECONDS", 1e6)
    with pytest.warns(UserWarning, match="data changed during the run"):
        orch.define(lambda path: Path(path).write_text("2"))(orch.File("data")).run()


def test_workers_that_outlive_an_edit(monkeypatch):
    def imports():
        import own_b

        return own_b.value()

    # The edits keep the size and the second, so that the workers' bytecode would pass as current.
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    with orch.Runtime("cache", "processes", workers=1):
        for value, computed in [(1, 1), (1, 0), (2, 1)]:
            write(own_a=f"def net(): return {value}"), os.utime("own_a.py", (0, 0))
            assert ((result := target("own_a.net").run()).sel(), result.computed) == (
                value,
                computed,
            )
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        write(own_b="def value(): return 10")
        node = orch.define(imports)()
        assert [node.run().computed for _ in range(2)] == [1, 0]
        write(own_b="def value(): return 200")
        importlib.reload(sys.modules["own_b"])
        assert node.run().sel() == 200
        # The key is of the module in this process, and the worker has only the file.
        sys.modules["own_b"].value = lambda: 3
        node.run()
    assert orch.Runtime("cache").run(node).sel() == 3


def test_an_import_does_not_excuse_a_change_to_a_value_that_the_module_cannot_reach():
    write(own_a="", own_b="")

    def sweep():
        scale = [1]

        def cell(name):
            importlib.import_module(f"own_{name}")
            scale[0] *= 2
            return scale[0]

        return orch.define(cell)(Dim("name", ["a", "b"]))

    with pytest.warns(UserWarning, match="the value scale changed while its cells ran"):
        sweep().run()
    assert sweep().dry_run().hits == 0


def test_an_import_may_add_a_submodule_to_a_package_that_the_function_reaches():
    write(own_p__net="VALUE = 2")
    package = importlib.import_module("own_p")

    @orch.define
    def cell():
        importlib.import_module("own_p.net")
        return package.net.VALUE

    assert cell().run().sel() == 2


@pytest.mark.parametrize(
    "plugin",
    [
        "from own_registry import ALL as MODELS\nMODELS['a'] = lambda: N",
        "from own_registry import register\nregister('a', lambda: N)",
        "from own_registry import Base\nclass A(Base):\n def __new__(cls): return N",
    ],
    ids=["another name", "a method", "a subclass"],
)
def test_an_import_may_fill_any_registry_that_the_module_reaches(plugin):
    write(
        own_registry="import importlib\nALL = {}\nregister = ALL.__setitem__\n"
        "class Base:\n known = {}\n def __init_subclass__(cls): cls.known['a'] = cls\n"
        "def get():\n importlib.import_module('own_plugin')\n return (ALL | Base.known)['a']()"
    )
    for value, computed in [(2, 1), (2, 0), (30, 1)]:
        forget()
        write(own_plugin=plugin.replace("N", str(value)))
        result = orch.define(importlib.import_module("own_registry").get)().run()
        assert (result.sel(), result.computed) == (value, computed)
