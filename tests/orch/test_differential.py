"""Random pipelines under random edits: a cached run equals plain calls, or it is refused.

The plain calls make every value anew for each cell, so none can disturb another.
"""

import collections
import importlib
import itertools
import operator
import random
import sys
from pathlib import Path

import pytest

from torch_mlu_cross import tensor_orch as orch

# Each way to come by a number, which the module below it gets from the knob of its name.
READINGS = {
    "constant": "CONSTANT",
    "helper": "helpers.helper()",
    "attribute": "Model.gain",
    "dunder": "Model.__gain__",
    "annotation": "len(typing.get_args(typing.get_type_hints(Model)['shape']))",
    "closure": "closed()",
    "target": "pkgutil.resolve_name('dif_models.net')()",
    "named": "pkgutil.resolve_name('dif_models.NAMED')",
    "imported": "pkgutil.resolve_name('dif_models.uses_import')()",
    "hidden": "from_lib()",
    "registry": "registered()",
    "callback": "operator.dif_callback()",
    "file": "int(pathlib.Path(file).read_text())",
    "unpickled": "settings.unpickled",
}
MODULES = {
    "dif_helpers": "ALL = {{}}\ndef register(f): ALL[f.__name__] = f\ndef helper(): return {helper}",
    "dif_models": "from dif_constants import IMPORTED\nNAMED = {named}\n"
    "def net(): return {target}\ndef uses_import(): return IMPORTED",
    "dif_constants": "IMPORTED = {imported}",
    "dif_plugin": "from dif_helpers import register\n@register\ndef plugin(): return {registry}",
    "lib/dif_hidden": "def value(): return {hidden}",
    "dif_main": """
import dataclasses, importlib, operator, pathlib, pkgutil, sys, typing
import numpy as np, pandas, torch
import dif_helpers as helpers
CONSTANT = {constant}
class Model:
    gain, __gain__ = {attribute}, {dunder}
    shape: tuple[(int,) * {annotation}]
class Settings:
    def __getstate__(self): return {{"version": 1}}
SETTINGS = Settings()
SETTINGS.unpickled = {unpickled}
closed = (lambda n: lambda: n)({closure})
def callback(): return {callback}
operator.dif_callback = callback
def from_lib():
    sys.path.insert(0, "lib")
    import dif_hidden
    sys.path.remove("lib")
    return dif_hidden.value()
def registered():
    importlib.import_module("dif_plugin")
    return helpers.ALL["plugin"]()
@dataclasses.dataclass
class Box:
    content: object
def layer(n):
    net = torch.nn.BatchNorm1d(1, affine=False)
    net.running_mean += n
    return net
""",
}
# How to make one that holds n, how to read that, and how to add n to it in place.
KINDS = {
    "list": ("[n]", "x[0]", "x[0] += n"),
    "nested": ("{'a': Box([n])}", "x['a'].content[0]", "x['a'].content[0] += n"),
    "array": ("np.full(2, n)", "x[0]", "x += n"),
    "tensor": ("torch.tensor([n])", "x[0]", "x.numpy()[0] += n"),
    "table": ("pandas.DataFrame({'a': [n]})", "x['a'][0]", "x['a'] += n"),
    "iterator": ("iter(range(n, 999))", "next(x)", "[next(x) for _ in range(n)]"),
    "mode": ("layer(n)", "x.running_mean + x.training", "x.eval().running_mean += n"),
    "large": ("np.full(1 << 17, n)", "x[-1]", "x[-1] += n"),
    "generator": ("(i for i in range(n, 999))", "next(x)", "next(x)"),
}
WEIGHTS = [3] * 7 + [1, 1]


class Project:
    """A source, and stages that each take the value of one before, and a dimension."""

    def __init__(self, rng):
        self.rng, self.remark = rng, ""
        self.knobs = dict.fromkeys(READINGS, 1)
        self.dims = {"a": [1, 2], "b": [3]}
        self.stages = [self.new_stage(at) for at in range(rng.randint(3, 5))]
        self.kind, self.direct = rng.choices(list(KINDS), WEIGHTS)[0], rng.random() < 0.3

    def new_stage(self, at):
        rng = self.rng
        return {
            "source": rng.randrange(at) if at else None,
            "dim": rng.choice("ab"),
            "readings": rng.sample(list(READINGS), 2),
            "changes": rng.random() < 0.6,
        }

    def edit(self):
        rng, draw = self.rng, self.rng.random()
        if draw < 0.7:
            used = [reading for stage in self.stages for reading in stage["readings"]]
            knob = rng.choice(used if draw < 0.6 else list(READINGS))
            self.knobs[knob] = rng.choice([n for n in (1, 2, 3) if n != self.knobs[knob]])
        elif draw < 0.8:
            self.dims[rng.choice("ab")] = rng.sample(range(1, 5), rng.randint(1, 3))
        elif draw < 0.9:
            at = rng.randrange(len(self.stages))
            self.stages[at] = self.new_stage(at)
        elif draw < 0.95:
            self.kind = rng.choices(list(KINDS), WEIGHTS)[0]
        else:
            self.remark += "# A remark.\n"

    def write(self):
        make, read, change = KINDS[self.kind]
        stages = f"def read(x): return float({read})\n"
        for at, stage in enumerate(self.stages):
            stages += f"def stage{at}(x, k, file, settings):\n"
            stages += f"    n = k + {' + 4 * '.join(READINGS[x] for x in stage['readings'])}\n"
            if not at:
                stages += f"    return {make}\n"
            elif stage["changes"]:
                stages += f"    {change}\n    return x\n"
            else:
                stages += f"    n = (n + int(read(x))) % 100\n    return {make}\n"
        stages += f"def given(n): return {make}\n"
        Path("lib").mkdir(exist_ok=True)
        Path("data").write_text(str(self.knobs["file"]))
        for name, text in MODULES.items():
            text = self.remark + text.format(**self.knobs) + stages * (name == "dif_main")
            Path(f"{name}.py").write_text(text)

    def nodes(self, main):
        built = []
        for at, stage in enumerate(self.stages):
            if not at and self.direct:
                built.append(main.given(self.knobs["constant"]))
                continue
            dim = orch.Dim(stage["dim"], self.dims[stage["dim"]]) if at else 0
            source = built[stage["source"]] if at else None
            function = orch.define(getattr(main, f"stage{at}"))
            built.append(function(source, dim, orch.File("data"), main.SETTINGS))
        return [orch.define(main.read)(node) for node in built[1:]]

    def plain(self, main, at, coords):
        stage = self.stages[at]
        if not at and self.direct:
            return main.given(self.knobs["constant"])
        source = self.plain(main, stage["source"], coords) if at else None
        k = coords[stage["dim"]] if at else 0
        return getattr(main, f"stage{at}")(source, k, "data", main.SETTINGS)


def started_anew(also=()):
    for name in [name for name in sys.modules if name.startswith("dif_")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    return [importlib.import_module(name) for name in ("dif_main", *also)][0]  # noqa: RUF015


def run_edits(seed, edits, tally):
    project = Project(rng := random.Random(seed))
    for edit in range(edits):
        project.edit()
        project.write()
        main = started_anew(["dif_models"] * (rng.random() < 0.3))
        runtime = orch.Runtime(f"cache{seed}", rng.choice(["serial"] * 3 + ["threads"]), workers=2)
        try:
            results = runtime.run(project.nodes(main))
        except orch.CellError as error:
            assert project.kind in ("large", "generator"), (seed, edit, error)
            assert "changed its argument" in str(error) or "has had it" in str(error)
            tally["refused"] += 1
            continue
        tally.update(equal=1, hits=results[0].hits, computed=results[0].computed)
        main = started_anew()
        for at, result in enumerate(results, 1):
            for labels in itertools.product(*result.coords.values()):
                coords = dict(zip(result.dims, labels, strict=True))
                expected = main.read(project.plain(main, at, coords))
                assert result.sel(**coords) == expected, (seed, edit, at, coords)


@pytest.mark.filterwarnings("ignore:.*not cached")
@pytest.mark.parametrize(
    ("seeds", "edits"),
    [
        (range(6), 8),
        *(pytest.param(range(x, x + 25), 20, marks=pytest.mark.slow) for x in range(0, 100, 25)),
    ],
)
def test_a_cached_run_equals_plain_calls_after_every_edit(seeds, edits, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(operator, "dif_callback", None, raising=False)
    tally = collections.Counter()
    for seed in seeds:
        run_edits(seed, edits, tally)
    print(dict(tally))
    # Neither refusing nor computing everything would pass.
    assert tally["equal"] > 3 * tally["refused"] and tally["hits"] > tally["computed"] / 5
