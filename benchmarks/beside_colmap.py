"""COLMAP models beside pycolmap: adjusting one of each camera model, and reading a large one.

python benchmarks/beside_colmap.py adjust [MODEL...] [--points N] [--cameras-per-rig N]
python benchmarks/beside_colmap.py read

The models come from `pycolmap.synthesize_dataset`. Both adjusters run with their defaults, from a
loaded model until they stop by themselves, and COLMAP's projections judge both results.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from pose_graphs import timed

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine
from torch_mlu_cross.factor.factors.lenses import LENSES

# Last, since its own copy of zlib breaks Python's if it is loaded before the system's.
import pycolmap  # isort: skip

TRUE_INTRINSICS = {
    **dict.fromkeys(["f", "fx", "fy"], 1280),
    **{"cx": 512, "cy": 384, "k": 0.05, "k1": 0.05, "k2": 0.01, "omega": 0.5},
}
OTHER_INTRINSICS = 0.001
NOISE = pycolmap.SyntheticNoiseOptions(
    rig_from_world_translation_stddev=0.02,
    rig_from_world_rotation_stddev=0.5,
    point3D_stddev=0.02,
    point2D_stddev=1.0,
)


def synthesized(model: str, **counts: int) -> pycolmap.Reconstruction:
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(
        camera_model_id=getattr(pycolmap.CameraModelId, model),
        camera_params=[TRUE_INTRINSICS.get(x, OTHER_INTRINSICS) for x in LENSES[model].parameters],
        **counts,
    )
    reconstruction = pycolmap.synthesize_dataset(options)
    pycolmap.synthesize_noise(NOISE, reconstruction)
    return reconstruction


def cost_by_colmap(reconstruction: pycolmap.Reconstruction) -> float:
    positions, total = {one: x.xyz for one, x in reconstruction.points3D.items()}, 0.0
    for image in reconstruction.images.values():
        seen = image.get_observation_points2D()
        local = image.cam_from_world() * np.array([positions[x.point3D_id] for x in seen])
        total += np.square(image.camera.img_from_cam(local) - [x.xy for x in seen]).sum() / 2
    return total


def adjust(folder: Path, arguments: argparse.Namespace) -> None:
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.solver_options.num_threads = torch.get_num_threads()
    print("| model | observations | speed-up | ms | steps | COLMAP's ms | cost / COLMAP's - 1 |")
    print("| --- " * 7 + "|")
    for model in arguments.models or [name for name in LENSES if name != "STEREO"]:
        start = synthesized(
            model,
            num_rigs=2,
            num_cameras_per_rig=arguments.cameras_per_rig,
            num_frames_per_rig=arguments.frames // 2,
            num_points3D=arguments.points,
            track_length=arguments.track_length,
        )
        start.write(folder)
        factor.read(folder).optimize(max_iterations=2)
        ours, theirs = [], []
        for _ in range(arguments.rounds):
            graph, peer = factor.read(folder), pycolmap.Reconstruction(folder)
            seconds, result = timed(graph.optimize)
            ours.append(seconds)
            theirs.append(timed(functools.partial(pycolmap.bundle_adjustment, peer, options))[0])
        factor.write(folder, graph, result)
        excess = cost_by_colmap(pycolmap.Reconstruction(folder)) / cost_by_colmap(peer) - 1
        own, other = statistics.median(ours), statistics.median(theirs)
        cells = [model, f"{start.compute_num_observations():,}", f"{other / own:.1f}"]
        cells += [f"{own * 1e3:,.0f}", f"{result.iterations}{'' if result.converged else '+'}"]
        print(f"| {' | '.join(cells)} | {other * 1e3:,.0f} | {excess:.0e} |", flush=True)


def read(folder: Path, arguments: argparse.Namespace) -> None:
    """2,000 images, each with a camera of its own, and 500,000 points that five of them see."""
    part = synthesized(
        "SIMPLE_RADIAL", num_rigs=20, num_frames_per_rig=1, num_points3D=5000, track_length=5
    )
    whole = pycolmap.Reconstruction()
    # COLMAP's generator takes images times points, so this is 100 copies of a hundredth.
    for first in range(0, 2000, 20):
        for one, image in part.images.items():
            camera = pycolmap.Camera(image.camera.todict() | {"camera_id": first + one})
            whole.add_camera_with_trivial_rig(camera)
            keypoints = np.array([x.xy for x in image.points2D])
            copy = pycolmap.Image(f"{first + one}.jpg", keypoints, first + one, first + one)
            whole.add_image_with_trivial_frame(copy, image.cam_from_world())
        for point in part.points3D.values():
            track = [
                pycolmap.TrackElement(first + x.image_id, x.point2D_idx)
                for x in point.track.elements
            ]
            whole.add_point3D(point.xyz, pycolmap.Track(track))
    for kind, write in {"binary": whole.write, "text": whole.write_text}.items():
        (own := folder / kind).mkdir()
        write(own)
        megabytes = sum(path.stat().st_size for path in own.iterdir()) / 1e6
        readers = factor.read, pycolmap.Reconstruction
        rounds = [[processor_time(x, own) for x in readers] for _ in range(arguments.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{kind}, {megabytes:,.0f} MB: a graph in {ours:.2f} s of processor time, pycolmap's "
            f"model in {theirs:.2f} s: {ours / theirs:.2f} times its time",
            flush=True,
        )


def processor_time(reader: Callable, folder: Path) -> float:
    start = time.process_time()
    model = reader(folder)
    seconds = time.process_time() - start
    del model
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=["adjust", "read"])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--points", type=int, default=2000)
    parser.add_argument("--frames", type=int, default=20)
    parser.add_argument("--cameras-per-rig", type=int, default=1)
    parser.add_argument("--track-length", type=int, default=-1, help="-1 is every image")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    pycolmap.logging.minloglevel = pycolmap.logging.stderrthreshold = int(pycolmap.logging.ERROR)
    print(f"{machine()}; pycolmap {pycolmap.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        (adjust if arguments.work == "adjust" else read)(Path(folder), arguments)


if __name__ == "__main__":
    main()
