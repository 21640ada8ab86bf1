import re

import pytest

from torch_mlu_cross import factor

from .support import run_python, shared_file


@pytest.mark.parametrize("mesh", [None, pytest.param("stanford-bunny.obj", marks=pytest.mark.slow)])
def test_mesh_normals(tmp_path, mesh):
    source = [shared_file(mesh)] if mesh else []
    picture = tmp_path / "mesh.png"
    printed = run_python("examples/mesh_normals.py", *source, "--output", picture, "--steps", 25)
    assert "bits: True" in printed.stdout and "finite: True" in printed.stdout
    assert f"({1113 if mesh else 0} unused)" in printed.stdout
    before, after = map(float, re.findall(r"off by ([\d.]+)", printed.stdout))
    assert after < before / 2
    assert picture.read_bytes().startswith(b"\x89PNG")


def run_example(name, size, tmp_path):
    picture = tmp_path / "picture.png"
    printed = run_python(f"examples/{name}.py", "--size", size, "--output", picture).stdout
    assert picture.read_bytes().startswith(b"\x89PNG")
    return printed


def numbers(pattern, text):
    return [float(group) for group in re.search(pattern, text).groups()]


def test_localise(tmp_path):
    printed = run_example("localise", 40, tmp_path)
    alone, fused = numbers(r"converged; RMS error (\S+) m .* and (\S+) m fused", printed)
    assert fused < alone / 3


@pytest.mark.parametrize(
    ("flights", "within"), [(2, 4), pytest.param(50, 0.8, marks=pytest.mark.slow)]
)
def test_the_errors_of_visual_inertial_odometry_agree_with_its_covariances(
    tmp_path, flights, within
):
    (nees,) = numbers(r"NEES (\S+)", run_example("visual_inertial", flights, tmp_path))
    assert nees == pytest.approx(6, abs=within)


def test_plan(tmp_path):
    assert run_example("plan", 25, tmp_path).count("converged, feasible True, clearance -") == 2


def test_arm(tmp_path):
    pytest.importorskip("yourdfpy")
    printed = run_example("arm", 20, tmp_path)
    clearance, miss, speed = numbers(r"clearance (\S+) m, miss (\S+), top speed (\S+)", printed)
    assert "converged, feasible True" in printed
    assert clearance > 0.01 and miss < 1e-9 and speed == 1


def test_robot(tmp_path):
    printed = run_python("examples/robot.py", "--size", 2, "--output", tmp_path / "a.gif").stdout
    miss, clearance, error = numbers(r"ended (\S+) m .* of (\S+) m .* of (\S+) m", printed)
    assert miss < 0.15 and clearance > 0.1 and error < 0.2
    assert "other starts led clear" in printed and "top speed 0.800" in printed
    assert all(f"\n{part} " in printed for part in ("smoother", "planner", "controller"))
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF")


def test_quadrotor(tmp_path):
    printed = run_example("quadrotor", 70, tmp_path)
    violation, miss = numbers(r"violation (\S+); final miss (\S+)", printed)
    thrust, torque, past = numbers(r"in (\d+) steps and a torque in (\d+); (\d+)", printed)
    assert violation < 1e-9 and miss < 0.1 and min(thrust, torque) > 3 and past == 0


def test_learn_controller(tmp_path):
    printed = run_example("learn_controller", 25, tmp_path)
    before, after, error = numbers(r"error (\S+) -> (\S+);.* within (\S+)%", printed)
    assert after < before / 10 and error < 5


def test_learn_weights(tmp_path):
    before, after = numbers(r"error (\S+) -> (\S+)", run_example("learn_weights", 15, tmp_path))
    assert after < before / 2


def test_a_sweep_with_one_more_level_computes_only_that_level(tmp_path):
    def run(*overrides):
        output = ["--output", tmp_path / "sweep.png"]
        return run_python("examples/sweep.py", "solve.poses=60", *overrides, *output).stdout

    assert "0 cells from the cache, 36 computed" in run()
    assert "6 cells from the cache, 12 computed" in run("solve.noise.dim=[1e-2, 3e-2, 1e-1, 2e-1]")


def test_edge_weights(tmp_path):
    printed = run_example("edge_weights", 12, tmp_path)
    equal, learnt, true = numbers(r"weights (\S+) m, learnt (\S+) m, true (\S+) m", printed)
    assert "0 cells from the cache" in printed and true < learnt < equal / 2


def test_the_demos_graph_solves_to_its_noise_floor(tmp_path):
    run_python("examples/pose_graph.py", "--size", 20, "--output", tmp_path / "sphere.g2o")
    result = factor.read(tmp_path / "sphere.g2o").optimize()
    # Each of the 380 loop closures leaves 6 degrees of freedom, and each of those costs a half.
    assert result.converged and result.cost == pytest.approx(380 * 3, rel=0.1)
    assert result.initial_cost > 100 * result.cost
