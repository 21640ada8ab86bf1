"""Configurations: sections, dimensions, references, overrides and limits."""

import dataclasses
import itertools
import random
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError
from torch_mlu_cross.tensor_orch.logical.config import references


@orch.define
def combine(a, b=0.0):
    return 2 * a - b


@orch.define
def load(split=None, path=None, **more):
    return path


YAML = """\
seed: {dim: [0, 1]}
base: 1e-3
combine:
  a: ${base}
  b: ${seed}
"""


@pytest.mark.parametrize(
    "text", [YAML, "\ufeff" + YAML.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_a_section_supplies_missing_arguments(text):
    Path("c.yaml").write_bytes(text.encode())
    with orch.Config("c.yaml") as config:
        node, explicit = combine(), combine(b=1)
    assert node.dims == ("seed",) and node.run().tensor.tolist() == [0.002, -0.998]
    assert explicit.run().sel() == -0.998 and config["seed"].coords == [0, 1]
    with orch.Config("c.yaml", ["base=2e0", "seed.dim=[5]", "combine.a={dim: [1, 2]}"]):
        assert combine().run().tensor.tolist() == [[-3], [-1]]
    with pytest.raises(TypeError, match=r"combine\(\): missing"):
        combine()


def test_a_parameter_called_dim_and_a_section_that_is_an_anchor():
    @orch.define
    def pool(dim, **more):
        pass

    Path("c.yaml").write_text(
        "axis: 1\ncommon: &common\n  k: {dim: [1, 2]}\n"
        "pool:\n  <<: *common\n  dim: [0, 1]\n  options:\n    dim: ${axis}\n"
    )
    with orch.Config("c.yaml", "axis = 2"):
        node = pool()
    assert node.coords == {"k": [1, 2]}
    assert node.inputs == {"dim": [0, 1], "k": node.inputs["k"], "options": {"dim": 2}}


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (YAML.replace("  b:", "  bb:"), [], "combine has no parameter 'bb'; did you mean 'b'"),
        (YAML.replace("combine", "combin"), [], "did you mean 'combine'"),
        (YAML + "plot: {size: 3}", [], "'plot' names no function"),
        (YAML, ["combine.c=1"], "'c'"),
        (YAML, ["base"], "key=value"),
        (YAML.replace("{base}", "{bass}"), [], "bass"),
        (YAML.replace("1]}", "1], nam: s}"), [], "no 'nam'"),
        ("# Nothing.", [], "empty"),
        (YAML + "base: 2", [], "duplicate key"),
        (YAML.replace("  a", "\ta"), [], r"line 4.*\\ta: "),
    ],
    ids=range(10),
)
def test_a_mistake_in_the_configuration_is_named(text, overrides, message):
    Path("c.yaml").write_text(text)
    with (
        pytest.raises(SweepError, match=f"(?s)c.yaml: .*{message}"),
        orch.Config("c.yaml", overrides),
    ):
        combine(1)


def configured(text, *overrides, function=load):
    Path("c.yaml").write_text(text)
    with orch.Config("c.yaml", overrides):
        return function()


def values(node):
    result = orch.Runtime(None).run(node)
    return result._cells.ravel()[result._positions()].tolist()


@pytest.fixture(autouse=True)
def resolvers(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    references.register_resolver("test_times", lambda a, b: a * b, use_cache=True)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("runs/${load.split}.pt", ["runs/a.pt", "runs/b.pt"]),
        ("${.split}${.split}", ["aa", "bb"]),
        ("${folder}/last", ["out/a/last", "out/b/last"]),
        ("${oc.env:DATA}/${load.split}", ["/data/a", "/data/b"]),
        ("${sizes.${load.split}}", [1, 20]),
        ("${test_times:${sizes.${.split}},2}", [2, 40]),
        ("${test_times:${.split},2}", ["aa", "bb"]),
        ("${oc.select:load.split,none}-${oc.select:absent,none}", ["a-none", "b-none"]),
        ("\\${load.split} is ${load.split}", ["${load.split} is a", "${load.split} is b"]),
        (["${.1}", "x${..split}"], [["xa", "xa"], ["xb", "xb"]]),
        ({"deep": {"file": "${load.split}.pt"}}, [{"deep": {"file": f"{x}.pt"}} for x in "ab"]),
        ("${load.split.dim[0]}${load.split}", ["aa", "ab"]),
        ({"dim": ["${load.split}/x", "y"]}, ["a/x", "y", "b/x", "y"]),
    ],
)
def test_text_that_refers_to_a_swept_value_is_resolved_for_each_cell(path, expected):
    sections = {"folder": "out/${load.split}", "sizes": {"a": 1, "b": 20}}
    with orch.Config({**sections, "load": {"split": {"dim": ["a", "b"]}, "path": path}}) as config:
        node = load()
        assert config["folder"] and config["sizes"]
    assert values(node) == expected
    exec(node.script, names := {})
    assert names["result"].coords == node.coords


@pytest.mark.parametrize("seed", range(15))
def test_each_cell_gets_what_omegaconf_gives_for_its_own_values(seed):
    rng = random.Random(seed)
    dims = {f"d{n}": rng.sample([1, 2.5, "x", "y z", True, None], 2) for n in range(3)}
    texts, known = {}, [f"top.{name}" for name in dims]
    for n in range(6):
        a, b = rng.choices(known, k=2)
        forms = ["${%s}/${%s}", "${%s}-${oc.select:%s}", "${%s}", ["${%s}", "${%s}"]]
        form = rng.choice(forms[:3] if n < 5 else forms)
        texts[f"t{n}"] = (
            [x % a for x in form] if isinstance(form, list) else form % (a, b)[: form.count("%s")]
        )
        known.append(f"top.t{n}")
    section = {**{name: f"${{top.{name}}}" for name in dims}, "path": "${top}"}
    declared = {name: {"dim": dict(enumerate(coords))} for name, coords in dims.items()}
    with orch.Config({"top": declared | texts, "load": section}):
        found = values(load())
    cells = [dict(zip(dims, x, strict=True)) for x in itertools.product(*dims.values())]
    configs = [OmegaConf.create({"top": cell | texts}) for cell in cells]
    expected = [OmegaConf.to_container(config.top, resolve=True) for config in configs]
    assert found == expected


MODELS = """
seed: {dim: [0, 1]}
model:
  dim:
    small: {width: 8, hidden: "${.width}", file: "s${seed}"}
    large: {width: 64, hidden: 3, file: l}
load:
  path: ["${model}.pt", "${model.hidden}", "${model.file}"]
"""


def test_a_reference_into_a_dimension_of_settings():
    node = configured(MODELS)
    assert node.coords == {"model": ["small", "large"], "seed": [0, 1]}
    assert (
        values(node) == [["small.pt", 8, "s0"], ["small.pt", 8, "s1"]] + [["large.pt", 3, "l"]] * 2
    )
    assert configured(MODELS, "model=choice(large)").coords["model"] == ["large"]


def test_a_text_has_the_key_of_the_same_text_written_out():
    node = configured("load: {split: {dim: [a, b]}, path: 'runs/${.split}'}")
    assert node.node(split="b").key == load("b", "runs/b").node().key


def test_tuples_ranges_and_objects_in_a_dict():
    section = {"split": {"dim": ((1, 2), (3, 4))}, "path": (torch.tanh, {"dim": range(2)})}
    with orch.Config({"load": section | {"k": Dim("own", [5])}}):
        node = load()
    assert node.coords == {"split": [(1, 2), (3, 4)], "path.1": [0, 1], "own": [5]}
    assert values(node)[:2] == [(torch.tanh, 0), (torch.tanh, 1)]
    with orch.Config(OmegaConf.create({"load": {"split": {"dim": (1, 2)}, "path": "${.split}!"}})):
        assert values(load()) == ["1!", "2!"]


def test_nested_dimensions_of_one_key_stay_apart_unless_they_are_one():
    node = configured(
        "load:\n  path:\n    encoder: &e {width: {dim: [1, 2]}}\n    again: *e\n"
        "    decoder: {width: {dim: [1, 2]}, dim: {dim: [7, 8]}}\n"
    )
    assert node.dims == ("encoder.width", "decoder.width", "dim")
    assert values(node.sel(**{"encoder.width": 2, "decoder.width": 1, "dim": 8})) == [
        {"encoder": {"width": 2}, "again": {"width": 2}, "decoder": {"width": 1, "dim": 8}}
    ]


def test_two_sections_share_a_dimension_of_one_key_and_two_overrides_do_not():
    text = "a: {k: {dim: [1, 2]}}\nb: {k: {dim: [2, 1]}}\nload: {path: '${a.k}-${b.k}'}"
    assert values(configured(text)) == ["1-1", "2-2"]
    with pytest.raises(SweepError, match="'k' have different labels"):
        configured(text, "b.k=1,2,3")
    fixed = "a: {k: 1}\nb: {k: 1}\nload: {path: '${a.k}-${b.k}'}"
    assert values(configured(fixed, "a.k=1,2", "b.k=1,2")) == ["1-1", "1-2", "2-1", "2-2"]


def test_paired_drawn_and_filtered_dimensions():
    text = """
trial: {dim: range(6)}
combine:
  a: {random: {low: 1e-3, high: 1, log: true}, along: trial, seed: 4}
  b: {dim: [0, 1, 0, 1, 0, 1], along: a}
  _where_: b == 1 and trial > 1
"""
    drawn = Dim.random("a", low=1e-3, high=1, log=True, along=Dim("trial", range(6)), seed=4).coords
    assert values(configured(text, function=combine)) == [2 * drawn[3] - 1, 2 * drawn[5] - 1]


@dataclasses.dataclass(frozen=True)
class Optimiser:
    lr: float = 0.1
    decay: float = 0.0

    def __post_init__(self):
        assert self.lr > 0, "lr must be positive"


@dataclasses.dataclass
class Training:
    optimiser: "Optimiser" = Optimiser(decay=0.5)
    data: orch.File | None = None
    stages: list[Optimiser] = dataclasses.field(default_factory=list)


@orch.define
def fit(settings: Training, options={"depth": 1, "act": "relu"}):  # noqa: B006
    return settings, options


def test_a_dataclass_is_built_from_its_section_for_each_cell():
    Path("d").touch()
    text = "fit: {settings: {optimiser: {lr: {dim: [1, 2]}}, data: d, stages: [{lr: 3}]}}"
    node = configured(text, "fit.settings.optimiser.decay=7", "options.depth=4", function=fit)
    assert values(node) == [
        (Training(Optimiser(lr, 7), orch.File("d"), [Optimiser(3)]), {"depth": 4, "act": "relu"})
        for lr in (1, 2)
    ]
    assert values(configured(text, function=fit))[0][0].optimiser.decay == 0.5
    with pytest.raises(SweepError, match="Optimiser has no field 'rl'"):
        configured(text, "fit.settings.optimiser.rl=1", function=fit)
    with pytest.raises(SweepError, match=r"at lr=-1: .*must be positive"):
        configured(text, "lr=1,-1", function=fit).run()


def test_a_field_is_set_in_each_value_of_a_dimension():
    text = "fit: {settings: {dim: {a: {optimiser: {lr: 1}}, b: {optimiser: {lr: 2}}}}}"
    for decays in ([3], [3, 4]):
        override = f"fit.settings.optimiser.decay={','.join(map(str, decays))}"
        found = values(node := configured(text, override, function=fit))
        shown = orch.Runtime(None).run(node).to_pandas().reset_index()
        assert [list(shown[x]) for x in shown if x in ("decay", "settings.optimiser.decay")] == [
            decays * 2
        ]
        assert [x.optimiser for x, _ in found] == [Optimiser(a, b) for a in (1, 2) for b in decays]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("load.path=1e-2,1e-3", [0.01, 0.001]),
        ("path=1,null,true,a b", [1, None, True, "a b"]),
        ("path=[1,2],[3]", [[1, 2], [3]]),
        ("path=[1,2]", [[1, 2]]),
        ("path={a: 1, b: 2}", [{"a": 1, "b": 2}]),
        ("path='a,b',\"1\",it's,c\\,d", ["a,b", "1", "it's", "c,d"]),
        ("path=range(1,7,2)", [1, 3, 5]),
        ("path=range(0,0.35,0.1)", [0.0, 0.1, 0.2, 0.3]),
        ("path=#1 *x: y", ["#1 *x: y"]),
        ("path=${load.split}/a,${load.split}/b", ["s/a", "s/b"]),
        ("+load.path=2", [2]),
    ],
)
def test_an_override_is_spelt_as_in_hydra(override, expected):
    found = values(configured("load: {split: s}", override))
    assert found == expected and list(map(type, found)) == list(map(type, expected))


def test_what_overrides_replace():
    assert values(configured("load: {path: text}", "load.path=a,b")) == ["a,b"]
    assert values(configured("load: {path: text}", "~load.path")) == [None]
    text = "load: {split: {dim: [1, 2], name: fold}, path: {dim: [3, 4], along: fold}}"
    node = configured(text, "fold=5,6", "load.path.dim=7,8")
    assert (node.coords, values(node)) == ({"fold": [5, 6]}, [7, 8])
    shared = "load: {split: &a {k: 1}, path: *a}"
    assert values(configured(shared, "load.split.k=2")) == [{"k": 1}]
    product = configured("load: {split: {k: 1}, path: {k: 1}}", "split.k=1,2", "path.k=1,2")
    assert product.dims == ("split.k", "path.k")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("load: {path: '${.path}/x'}", [], "load.path: the reference leads back to itself"),
        ("load: {path: '???'}", [], "load.path: the value is missing"),
        ("load: {path: '${oc.env:NO_SUCH_NAME}'}", [], "load.path: .*NO_SUCH_NAME"),
        ("load: {path: '${load'}", [], "load.path: "),
        ("load: {path: {dim: [1], along: x}}", [], "along 'x', and the dimensions are"),
        ("load: {path: {dim: 'range(a)'}}", [], "not of the form range"),
        ("k: {dim: [1]}\nload: {path: {random: {lo: 1}, along: k}}", [], "no 'lo'"),
        ("load: {path: 1}", ["pth=1"], "no function or parameter 'pth'; did you mean 'path'"),
        ("load: {path: 1}", ["path=1,"], "between commas is empty"),
        ("load: {path: 1}", ["path=interval(0,1)"], "no interval"),
        ("load: {path: {k: 1}}", ["load.path.j=1"], "no key 'j'"),
        ("load: {path: {k: 1}, split: {k: 1}}", ["k=2"], "any of"),
        ("load: {path: [1}", [], "line 1"),
        ("load:\n  split: 1\n  path:\xa02\n  k: 3", [], r"line 3: '  path:\\xa02'"),
        (MODELS, ["model=small,huge"], r"its labels are \['small', 'large'\]"),
        ("[1]", [], "top level"),
        ("load: &a {path: *a}", [], "holds itself"),
        ("load: " + "[" * 100_000, [], "nest"),
        ("load:\n" + "- " * 100_000, [], "nested more than 100 deep"),
        ("#" * (1 << 22) + "\n", [], "limit of 4,194,304 bytes"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            [],
            "over 5,000,000",
        ),
        (
            "a0: [1]\n" + "".join(f"a{n + 1}: ['${{a{n}}}', '${{a{n}}}']\n" for n in range(60)),
            [],
            "over 5,000,000",
        ),
        (
            "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(60)),
            [],
            "characters long",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_is_named(text, overrides, message):
    with pytest.raises(SweepError, match=f"(?s)c.yaml: .*{message}"):
        configured(text, *overrides)


@pytest.mark.parametrize("count", [20_000, pytest.param(500_000, marks=pytest.mark.slow)])
def test_a_long_list_is_within_the_limit(count):
    node = configured(f"load:\n  split: {{dim: {list(range(count))}}}\n  path: r${{.split}}\n")
    assert node.shape == (count,) and values(node.sel(split=count - 1)) == [f"r{count - 1}"]


def test_scalars_are_read_as_omegaconf_reads_them():
    text = (
        "[1e-3, -1E3, 1.5e3, 1_000, 010, 0x1f, no, ~, 2024-01-02, 1.0.0, '1e3', .inf, 1e, e3, 3.]"
    )
    (found,) = values(configured(f"load: {{path: {text}}}"))
    assert list(map(repr, found)) == list(map(repr, OmegaConf.create(text)))
