"""What comes back: fields, tables, data sets, the best cell, and labels as they print."""

import collections
import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError

xarray = pytest.importorskip("xarray")


@dataclasses.dataclass
class Metrics:
    loss: float
    acc: float


@dataclasses.dataclass
class Model:
    width: int
    act: type = torch.nn.ReLU


Scores = collections.namedtuple("Scores", "loss acc")


@orch.define
def echo(x):
    return x


@orch.define
def train(model, lr):
    if (model.width, lr) == (8, 0.5):
        raise ArithmeticError("<diverged>")
    steps = model.width // 4
    return {"loss": lr / model.width, "val/acc": {"top1": 1 - lr}, "curve": torch.ones(steps)}


@pytest.fixture
def result():
    models = Dim("model", [Model(8), Model(16, torch.nn.Tanh)])
    return orch.Runtime(None, keep_going=True).run(train(models, Dim("lr", [0.5, 0.25])))


@pytest.mark.parametrize("kind", [dict, Metrics, Scores])
def test_a_field_is_a_node_and_a_column(kind):
    node = orch.define(lambda k: kind(loss=1.0 / k, acc=k / 10))(Dim("k", [1, 2]))
    mean = orch.define(reduce="k")(torch.mean)
    found = orch.Runtime().run({"all": node, "acc": node["acc"], "loss": mean(node["loss"])})
    assert found["acc"].tensor.tolist() == [0.1, 0.2] and found["loss"].sel() == 0.75
    assert found["all"].computed == 3
    assert found["all"].to_pandas().to_dict("list") == {"loss": [1, 0.5], "acc": [0.1, 0.2]}
    with pytest.raises(SweepError, match=r"no field 'top'; it has \['loss', 'acc'\]"):
        node["top"].run()


def test_a_plain_tuple_has_fields_by_position():
    node = orch.define(divmod)(Dim("k", [7, 9]), 4)
    assert node[1].run().tensor.tolist() == node.run()[-1].tensor.tolist() == [3, 1]
    assert list(node.run().to_dataset()) == ["0", "1"]


def test_a_table_has_the_fields_of_a_dimension_and_nan_for_a_failure(result):
    frame = result.to_pandas().reset_index()
    assert frame["model.width"].tolist() == [8, 8, 16, 16]
    assert frame["model.act"].tolist() == ["ReLU", "ReLU", "Tanh", "Tanh"]
    losses = [math.nan, 1 / 32, 1 / 32, 1 / 64]
    np.testing.assert_equal(frame["loss"].to_numpy(), losses)
    np.testing.assert_equal(result["loss"].tensor.ravel().numpy(), losses)
    assert frame["val/acc.top1"].tolist()[1:] == [0.75, 0.5, 0.75]
    assert result.best("val/acc.top1")["lr"] == 0.5
    assert result.sel(width=16, lr=0.5)["loss"] == 1 / 32


def test_classes_are_known_by_name():
    result = orch.define(lambda act: act()(torch.tensor(-1.0)))(
        Dim("act", [torch.nn.ReLU, torch.nn.Identity])
    ).run()
    assert result.to_pandas()["act.name"].tolist() == ["ReLU", "Identity"]
    assert result.sel(act="Identity") == result.sel(act=torch.nn.Identity) == -1


def test_a_partial_is_known_by_its_function_and_arguments():
    made = [functools.partial(torch.optim.SGD, lr=1), functools.partial(torch.optim.Adam, lr=2)]
    frame = orch.define(callable)(Dim("optimiser", made)).run().to_pandas()
    assert frame[["optimiser.name", "optimiser.lr"]].values.tolist() == [["SGD", 1], ["Adam", 2]]


def test_a_data_set_comes_back_from_netcdf(result):
    pytest.importorskip("netCDF4")
    result.to_dataset().to_netcdf("saved.nc")
    saved = xarray.load_dataset("saved.nc")
    assert saved["val.acc.top1"].sel(model=1).values.tolist() == [0.5, 0.75]
    assert saved["model.act"].values.tolist() == ["ReLU", "Tanh"]
    np.testing.assert_equal(saved["curve"].sel(model=0, lr=0.25).values, [1, 1, np.nan, np.nan])
    odd = orch.define(lambda a, b: str(a))(Dim("a", [(1, 2), Path("x")]), Dim("b", [None, 1.5]))
    odd.run().to_dataset().to_netcdf("odd.nc")
    assert xarray.load_dataset("odd.nc")["value"].sel(a="x", b=1.5) == "x"


def test_the_best_cell_is_one_that_sel_takes_back(result):
    best = result.best("loss")
    assert best == {"model": 1, "model.width": 16, "model.act": "Tanh", "lr": 0.25}
    assert result.sel(**best)["loss"] == 1 / 64
    assert result.best("loss", maximize=True)["model.width"] == 8
    assert echo(Dim("x", {"a": math.nan, "b": 2, "c": 1})).run().best() == {"x": "c"}
    with pytest.raises(SweepError, match="name one of the fields"):
        result.best()


def test_a_notebook_shows_tables_in_which_text_stays_text(result):
    shown = result._repr_html_()
    assert shown.count("<tr>") == 5 and "<th>model.width</th>" in shown
    assert "&lt;diverged&gt;" in shown and "<diverged>" not in shown
    shown = echo(Dim("x", range(10**6)))._repr_html_()
    assert shown.count("<tr>") == 62 and "<td>999999</td>" in shown


@pytest.mark.parametrize(
    ("coords", "label", "at"),
    [
        (np.linspace(0, 1, 11), 0.3, 3),
        (torch.linspace(0, 1, 4), 0.3333, 1),
        (np.logspace(-3, 0, 7), 0.00316228, 1),
        (np.logspace(-5, 0, 6), 1e-5, 0),
        ([0.3, 0.1 + 0.2], 0.3, 0),
        ([(0.1 + 0.2, 1), (0.5, 1)], (0.3, 1), 0),
    ],
)
def test_a_float_label_is_selected_as_it_prints(coords, label, at):
    node = echo(Dim("x", coords))
    assert node.sel(x=label).run().sel() == node.run().sel(x=label) == coords[at]


def test_a_label_that_is_only_near_is_not_selected():
    with pytest.raises(SweepError, match=r"no label 0\.3"):
        echo(Dim("x", [0.31, 0.5])).sel(x=0.3)
    with pytest.raises(SweepError, match="several labels"):
        echo(Dim("x", [0.33331, 0.33332])).sel(x=0.3333)
