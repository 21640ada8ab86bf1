"""COLMAP models, against pycolmap."""

import re
import struct

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main
from torch_mlu_cross.factor import FileFormatError, GraphError
from torch_mlu_cross.factor.factors.lenses import LENSES
from torch_mlu_cross.factor.formats.colmap import binary

pycolmap = pytest.importorskip("pycolmap")
pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)

KINDS = pytest.mark.parametrize("suffix", [".bin", ".txt"])
USUAL = {"f": 1280, "fx": 1280, "fy": 1200, "cx": 512, "cy": 384, "k": 0.05, "omega": 0.5}


def synthesized(model="SIMPLE_RADIAL", parameters=None, cameras=2, points=40, frames=3):
    """Two rigs, with keypoints that have no point, and noise on everything."""
    pycolmap.set_random_seed(0)
    found = pycolmap.synthesize_dataset(
        pycolmap.SyntheticDatasetOptions(
            num_rigs=2,
            num_cameras_per_rig=cameras,
            num_frames_per_rig=frames,
            num_points3D=points,
            camera_model_id=getattr(pycolmap.CameraModelId, model),
            camera_params=parameters or [USUAL.get(x, 0.001) for x in LENSES[model].parameters],
        )
    )
    noise = pycolmap.SyntheticNoiseOptions(
        rig_from_world_translation_stddev=0.02,
        rig_from_world_rotation_stddev=0.5,
        point3D_stddev=0.02,
        point2D_stddev=1.0,
    )
    pycolmap.synthesize_noise(noise, found)
    for one, point in found.points3D.items():
        point.color = [one % 256, 7, 200]
    return found


def saved(model, folder, suffix=".bin"):
    folder.mkdir(exist_ok=True)
    (model.write if suffix == ".bin" else model.write_text)(folder)
    return folder


def cost_of(model):
    total = 0.0
    for image in model.images.values():
        for seen in image.get_observation_points2D():
            local = image.cam_from_world() * model.points3D[seen.point3D_id].xyz
            total += np.square(image.camera.img_from_cam(local) - seen.xy).sum() / 2
    return total


def labels_of(model):
    """All that no adjustment changes."""
    return (
        {k: (x.model, x.width, x.height) for k, x in model.cameras.items()},
        {k: sorted(map(str, x.sensor_ids())) for k, x in model.rigs.items()},
        {k: (x.rig_id, sorted(map(str, x.data_ids))) for k, x in model.frames.items()},
        {
            k: (x.name, x.camera_id, [(*y.xy, y.point3D_id) for y in x.points2D])
            for k, x in model.images.items()
        },
        {
            k: (*x.color, [(y.image_id, y.point2D_idx) for y in x.track.elements])
            for k, x in model.points3D.items()
        },
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(path, change):
    path.write_text(change(path.read_text()), newline="")


@KINDS
def test_a_model_that_is_written_unchanged_has_lost_nothing(tmp_path, suffix):
    model = synthesized()
    graph = factor.read(saved(model, tmp_path / "in", suffix))
    assert float(graph.cost()) == pytest.approx(cost_of(model), rel=1e-9)
    factor.write(tmp_path / "out", graph)
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {suffix}
    again, first = (
        saved(pycolmap.Reconstruction(tmp_path / name), tmp_path / f"{name} again")
        for name in ("out", "in")
    )
    assert contents(again) == contents(first)
    assert suffix == ".txt" or contents(tmp_path / "out") == contents(tmp_path / "in")


@pytest.mark.parametrize(
    ("name", "cameras"),
    [
        ("SIMPLE_RADIAL", 1),
        ("SIMPLE_RADIAL", 2),
        *(pytest.param(x, 2, marks=pytest.mark.slow) for x in LENSES if x != "STEREO"),
    ],
)
def test_the_command_refines_what_colmap_s_adjuster_does(tmp_path, name, cameras):
    model = synthesized(
        name, cameras=cameras, points=200 if len(LENSES[name].parameters) > 4 else 40
    )
    assert main(["solve", str(saved(model, tmp_path / "in")), "-o", str(tmp_path / "a/b")]) == 0
    ours = pycolmap.Reconstruction(tmp_path / "a/b")
    assert labels_of(ours) == labels_of(model)
    for one, camera in ours.cameras.items():
        changed = np.flatnonzero(camera.params != model.cameras[one].params).tolist()
        assert changed == sorted(camera.focal_length_idxs() + camera.extra_params_idxs())
    errors = [point.error for point in ours.points3D.values()]
    ours.update_point_3d_errors()
    assert errors == pytest.approx([point.error for point in ours.points3D.values()])
    pycolmap.bundle_adjustment(model, pycolmap.BundleAdjustmentOptions(print_summary=False))
    # COLMAP fits some noise with a pole of each rational lens, which our prior rules out.
    pole = 2.5 * len(model.cameras) * (name == "FULL_OPENCV")
    assert cost_of(ours) == pytest.approx(cost_of(model), rel=1e-3, abs=pole)


@pytest.mark.parametrize(("refine", "changed"), [([], []), (["principal-point"], [1, 2])])
def test_only_what_is_asked_for_is_refined(tmp_path, refine, changed):
    graph = factor.read(saved(synthesized(), tmp_path), refine=refine)
    result, guess = graph.optimize(), graph.guess()
    lenses, mounts = graph.variables("intrinsics"), graph.variables("rig sensor")
    assert (result[lenses] != guess[lenses]).any(0).nonzero().flatten().tolist() == changed
    assert torch.equal(result[mounts].vector(), guess[mounts].vector())
    with pytest.raises(GraphError, match="cannot refine 'zoom'"):
        factor.read(tmp_path, refine=["zoom"])


@KINDS
def test_a_model_from_before_rigs_stays_one(tmp_path, suffix):
    model = synthesized(cameras=1)
    folder = saved(model, tmp_path / "in", suffix)
    (folder / f"rigs{suffix}").unlink()
    with pytest.raises(FileFormatError, match=f"has frames{suffix} and no rigs{suffix}"):
        factor.read(folder)
    (folder / f"frames{suffix}").unlink()
    graph = factor.read(folder)
    result = graph.optimize()
    factor.write(tmp_path / "out", graph, result)
    assert contents(tmp_path / "out").keys() == contents(folder).keys()
    assert cost_of(pycolmap.Reconstruction(tmp_path / "out")) == pytest.approx(result.cost)


def test_no_file_of_an_older_model_outlives_a_write(tmp_path):
    graph = factor.read(saved(synthesized(cameras=1), tmp_path / "in", ".txt"))
    result = graph.optimize()
    factor.write(saved(synthesized(points=5), tmp_path / "out"), graph, result)
    assert cost_of(pycolmap.Reconstruction(tmp_path / "out")) == pytest.approx(result.cost)


def test_what_was_removed_is_gone_from_the_model(tmp_path):
    graph = factor.read(saved(synthesized(), tmp_path / "in"))
    graph.remove(graph.landmarks[0]), graph.remove(graph.poses[-1])
    graph.remove(graph.factors[0], at=[9, 10])
    factor.write(tmp_path / "out", graph)
    model = pycolmap.Reconstruction(tmp_path / "out")
    assert (model.num_points3D(), model.num_reg_frames()) == (39, 5)
    assert cost_of(model) == pytest.approx(float(graph.cost()))
    assert float(factor.read(tmp_path / "out").cost()) == pytest.approx(float(graph.cost()))


def test_what_nothing_determines_is_noted_and_kept(tmp_path):
    model = synthesized(cameras=1)
    lone = model.add_point3D([1.0, 2.0, 3.0], pycolmap.Track())
    behind = model.images[1].cam_from_world().inverse() * np.array([0, 0, -1.0])
    model.points3D[1].xyz = behind
    graph = factor.read(saved(model, tmp_path / "in"))
    notes = "; ".join(graph.notes)
    assert "behind their camera" in notes and f"point {lone}" in notes
    factor.write(tmp_path / "out", graph, graph.optimize())
    again = pycolmap.Reconstruction(tmp_path / "out")
    assert labels_of(again) == labels_of(model) and again.points3D[lone].xyz.tolist() == [1, 2, 3]


def test_a_point_with_one_observation_and_a_frame_with_two_stay_as_they_are(tmp_path):
    folder = saved(synthesized(cameras=1), tmp_path)
    graph = factor.read(folder)
    frames, points = (np.array(x.ids) for x in graph.factors[0].variables[:2])
    spare = np.append(np.flatnonzero(points == 7)[1:], np.flatnonzero((frames == 3) & (points > 2)))
    graph.remove(graph.factors[0], at=spare)
    factor.write(folder, graph)
    graph = factor.read(folder)
    result, frame, point = graph.optimize(), graph.poses.with_ids(3), graph.landmarks.with_ids(7)
    assert result.converged and "observations of points with fewer than 2" in graph.notes[0]
    assert torch.equal(result[point], graph.guess()[point])
    assert torch.equal(result[frame].vector(), graph.guess()[frame].vector())


def test_a_rig_whose_reference_sees_nothing_keeps_its_mounts(tmp_path):
    model = synthesized()
    for image in model.images.values():
        if image.camera_id == model.rigs[1].ref_sensor_id.id:
            for keypoint in image.get_observation_point2D_idxs():
                model.delete_observation(image.image_id, keypoint)
    graph = factor.read(saved(model, tmp_path))
    assert graph.optimize().converged and "rig sensor 2" in graph.notes[-1]


def test_a_frame_s_pose_counts_where_its_image_s_differs(tmp_path):
    model = synthesized()
    path = saved(model, tmp_path, ".txt") / "images.txt"
    edit(path, lambda text: re.sub(r"\n(1( \S+){4}) \S+", r"\n\1 99", text, count=1))
    graph = factor.read(tmp_path)
    assert graph.notes == ["took from its frame, as COLMAP does, the differing pose of image 1"]
    assert float(graph.cost()) == pytest.approx(cost_of(pycolmap.Reconstruction(tmp_path)))


def test_a_rational_lens_gets_a_prior_that_costs_nothing_at_first(tmp_path):
    model = synthesized("FULL_OPENCV", cameras=1)
    graph = factor.read(saved(model, tmp_path))
    assert "prior of sigma 10" in graph.notes[0] and len(graph.factors) == 2
    assert float(graph.cost()) == pytest.approx(cost_of(model))
    assert not factor.read(tmp_path, refine=["focal-length"]).notes


def test_pixels_that_were_updated_are_written(tmp_path):
    graph = factor.read(saved(synthesized(cameras=1), tmp_path))
    graph.factors[0].update(pixel=500 * torch.rand(*graph.factors[0].shape, 2, dtype=torch.float64))
    factor.write(tmp_path, graph)
    assert cost_of(pycolmap.Reconstruction(tmp_path)) == pytest.approx(float(graph.cost()))


def test_ids_may_be_large_and_in_any_order(tmp_path):
    (tmp_path / "cameras.txt").write_text("4000000000 SIMPLE_PINHOLE 9 9 10 0 0\n")
    ids = {"4000000001": "0", "5": "-1"}
    keypoints = f"0 0 {2**63 + 1} 9 9 -1 1 0 3 0 1 2"
    (tmp_path / "images.txt").write_text(
        "".join(f"{one} 1 0 0 0 {x} 0 0 4000000000 a.jpg\n{keypoints}\n" for one, x in ids.items())
    )
    # The permutation that sorts these is not its own inverse.
    points = {2**63 + 1: ("0 0 5", 0), 2: ("0 1 5", 3), 3: ("1 0 5", 2)}
    (tmp_path / "points3D.txt").write_text(
        "".join(f"{one} {at} 0 0 0 0 5 {k} 4000000001 {k}\n" for one, (at, k) in points.items())
    )
    graph = factor.read(tmp_path)
    assert (graph.poses.ids, graph.landmarks.ids) == ([5, 4000000001], [2, 3, 2**63 + 1])
    assert float(graph.cost()) == pytest.approx((0 + 1 + 1 + 4 + 1 + 5) / 2)


def unified(point, intrinsics):
    focal, centre, (alpha, beta) = intrinsics.split(2)
    distance = (beta * point[:2].square().sum() + point[2] ** 2).sqrt()
    return focal * point[:2] / (alpha * distance + (1 - alpha) * point[2]) + centre


def test_a_model_that_is_not_built_in_is_refused_by_name_or_taken_as_a_function(tmp_path):
    model = synthesized("EUCM", [1280, 1200, 512, 384, 0.5, 1.1], cameras=1)
    folder = saved(model, tmp_path / "in")
    with pytest.raises(FileFormatError, match=r"cameras.bin: camera \d has the model 'EUCM'"):
        factor.read(folder)
    graph = factor.read(folder, camera_models={"EUCM": unified}, refine=["focal-length"])
    assert float(graph.cost()) == pytest.approx(cost_of(model), rel=1e-9)
    result = graph.optimize()
    factor.write(folder, graph, result)
    assert cost_of(pycolmap.Reconstruction(folder)) == pytest.approx(result.cost)


def test_cameras_are_converted_to_another_model_or_to_one_s_own(tmp_path):
    folder = saved(synthesized(cameras=1), tmp_path / "in")
    before = float(factor.read(folder).cost())

    def own(point, p):
        return LENSES["RADIAL"](point, p)

    for name, models in (("radial", None), ("Mine", {"Mine": own})):
        graph = factor.read(folder, camera_models=models, convert=lambda _, p, n=name: (n, [*p, 0]))
        assert float(graph.cost()) == pytest.approx(before)
        result = graph.optimize()
        factor.write(tmp_path / name, graph, result)
        again = factor.read(tmp_path / name, camera_models=models)
        assert float(again.cost()) == pytest.approx(result.cost)
    assert pycolmap.Reconstruction(tmp_path / "radial").cameras[1].model.name == "RADIAL"
    with pytest.raises(GraphError, match="no number for the camera model Mine"):
        factor.write(folder, graph)
    notes = factor.read(tmp_path / "radial", camera_models={"RADIAL": own}).notes
    assert "COLMAP will use its own formula" in notes[0]
    for convert, message in (
        (lambda name, p: p, "must return a model's name"),
        (lambda name, p: ("two words", p), "must return a model's name"),
        (lambda name, p: ("OPENCV", p), "4 parameters, and COLMAP's OPENCV takes 8"),
        (lambda name, p: ("Mine", p), "'Mine', which is not built in"),
    ):
        with pytest.raises(GraphError, match=message):
            factor.read(folder, convert=convert)


def test_a_wrong_path_says_what_to_pass(tmp_path, capsys):
    (tmp_path / "sparse").mkdir()
    folder = saved(synthesized(), tmp_path / "sparse/0")
    for path, message in (
        (folder / "images.bin", f"pass its folder, {folder}"),
        (tmp_path, f"pass the folder of one: {folder}"),
    ):
        assert main(["solve", str(path)]) == 1 and message in capsys.readouterr().err
    for option, output, message in (
        ("-o", folder / "images.bin", "Not a directory"),
        ("-o", "-", "its output is a folder"),
        ("--tum", folder / "images.bin", "would overwrite"),
    ):
        assert main(["solve", str(folder), option, str(output)]) == 1
        assert message in capsys.readouterr().err


def test_a_scene_is_drawn(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    picture = tmp_path / "scene.png"
    assert main(["solve", str(saved(synthesized(), tmp_path / "in")), "--plot", str(picture)]) == 0
    before, after, errors = np.array_split(image.imread(picture)[..., :3], 3, 1)

    def has(panel, colour):
        return (np.abs(panel - np.array(colour) / 255).max(-1) < 0.15).any()

    points, cameras, histogram = (255, 127, 14), (31, 119, 180), (128, 198, 128)
    assert all(has(panel, colour) for panel in (before, after) for colour in (points, cameras))
    assert has(errors, histogram)


@pytest.mark.parametrize(
    "variant",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.rstrip("\n"),
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n"),
        lambda text: re.sub(r"#.*\n", "", text),
    ],
)
def test_text_as_people_save_it(tmp_path, variant):
    model = synthesized()
    for path in saved(model, tmp_path, ".txt").iterdir():
        edit(path, variant)
    assert float(factor.read(tmp_path).cost()) == pytest.approx(cost_of(model), rel=1e-9)


def test_a_name_keeps_its_spaces_and_its_letters(tmp_path):
    model = synthesized()
    model.images[1].name = "été 2/# 1 2 3.jpg"
    graph = factor.read(saved(model, tmp_path / "binary"))
    factor.write(saved(model, tmp_path / "text", ".txt"), graph)
    factor.write(tmp_path / "binary", factor.read(tmp_path / "text"))
    assert labels_of(pycolmap.Reconstruction(tmp_path / "binary")) == labels_of(model)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("cameras", r" 0\.05\d*\n", "\n", "has 3 parameters, and SIMPLE_RADIAL takes 4"),
        ("cameras", r" 1280 ", " nan ", "a NaN"),
        ("cameras", r" 1280 ", " 1280,5 ", "decimals take a point"),
        ("points3D", r"\n(\d.*\n)", r"\n\1\1", "is there twice"),
        ("points3D", r"(\n\d.*) \d+\n", r"\1\n", "is it cut short"),
        ("points3D", r"(\n\d.*) \d+ \d+\n", r"\1 99 0\n", "that image is not there"),
        ("points3D", r"(\n\d.*) \d+\n", r"\1 9999\n", "has fewer keypoints"),
        ("frames", r"\n(\d+ \d+) \S+", r"\n\1 5", "quaternion whose length is not 1"),
        ("frames", r"\n(\d+) \d+", r"\n\1 77", "names the rig 77"),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, old, new, message):
    path = saved(synthesized(), tmp_path, ".txt") / f"{name}.txt"
    edit(path, lambda text: re.sub(old, new, text, count=1))
    with pytest.raises(FileFormatError, match=rf"{name}\.txt:\d+: .*{message}"):
        factor.read(tmp_path)


@pytest.mark.parametrize("part", ["cameras", "rigs", "frames", "images", "points3D"])
def test_a_count_that_promises_more_than_the_file_holds(tmp_path, part, monkeypatch):
    path = saved(synthesized(), tmp_path) / f"{part}.bin"
    whole = path.read_bytes()
    path.write_bytes(struct.pack("<Q", 2**40) + whole[8:])
    with pytest.raises(
        FileFormatError, match=rf"{part}.bin: at byte 8, 1,099,511,627,776 .* promised"
    ):
        factor.read(tmp_path)
    path.write_bytes(whole + b"\0")
    with pytest.raises(FileFormatError, match="1 bytes after the last record"):
        factor.read(tmp_path)
    monkeypatch.setattr(binary, "MAX_BYTES", 10)
    with pytest.raises(FileFormatError, match="larger than the limit"):
        factor.read(tmp_path)
