"""Arms from URDF files, against yourdfpy's own kinematics and trimesh's shapes."""

import math

import numpy as np
import pytest
import torch

from torch_mlu_cross.factor import Arm, FileFormatError, GraphError, Pose

yourdfpy, trimesh = pytest.importorskip("yourdfpy"), pytest.importorskip("trimesh")

TEXT = """<?xml version="1.0"?>
<robot name="sample">
  <link name="floor"/>
  <link name="stand"><collision><geometry><sphere radius="0.2"/></geometry></collision></link>
  <link name="boom"><collision><origin xyz="0.2 0 0" rpy="0 1.5 0"/>
    <geometry><cylinder radius="0.04" length="0.4"/></geometry></collision></link>
  <link name="slide"><collision>
    <geometry><mesh filename="package://parts/slab.stl" scale="0.001 0.002 0.001"/></geometry>
  </collision></link>
  <link name="hand"/>
  <link name="finger"><collision><geometry><box size="0.02 0.03 0.1"/></geometry></collision></link>
  <link name="tool"/>
  <joint name="bolt" type="fixed"><parent link="floor"/><child link="stand"/>
    <origin xyz="0.1 0.2 0.3" rpy="0.1 0.2 0.3"/></joint>
  <joint name="swing" type="revolute"><parent link="stand"/><child link="boom"/>
    <origin xyz="0 0 0.25" rpy="0.4 0 -0.7"/><axis xyz="0 0.6 0.8"/>
    <limit lower="-2" upper="1" velocity="1.5" effort="9"/></joint>
  <joint name="extend" type="prismatic"><parent link="boom"/><child link="slide"/>
    <origin xyz="0.4 0 0" rpy="0 0.3 0"/><limit lower="0" upper="0.3" velocity="0" effort="9"/></joint>
  <joint name="spin" type="continuous"><parent link="slide"/><child link="hand"/>
    <origin xyz="0.1 0 0.05" rpy="1 2 3"/><axis xyz="0 0 -1"/></joint>
  <joint name="grip" type="prismatic"><parent link="hand"/><child link="finger"/>
    <axis xyz="0 1 0"/><limit lower="0.01" upper="0.04" velocity="1" effort="9"/></joint>
  <joint name="mount" type="fixed"><parent link="hand"/><child link="tool"/>
    <origin xyz="0 0.02 0.1" rpy="0 -1 0.5"/></joint>
</robot>
"""
SLAB = [200, 40, 30]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "parts" / "urdf").mkdir(parents=True)
    trimesh.creation.box(SLAB).export(tmp_path / "parts" / "slab.stl")
    (tmp_path / "parts" / "urdf" / "sample.urdf").write_text(TEXT)
    return tmp_path / "parts" / "urdf" / "sample.urdf"


def test_joints_limits_and_the_tips_pose_are_the_files(path):
    base = Pose([0.3, -0.5, 1.0], [1.0, 2, 3])
    arm = Arm.from_urdf(path, "tool", base=base, radius=0.05)
    assert arm.joint_names == ("swing", "extend", "spin") and arm.prismatic == (False, True, False)
    assert arm.link_names == ("stand", "boom", "slide", "hand")
    assert (arm.lower.tolist(), arm.upper.tolist()) == ([-2, 0, -math.inf], [1, 0.3, math.inf])
    assert arm.max_speed.tolist() == [1.5, math.inf, math.inf]
    assert (arm.radius, arm.spheres) == (0.05, None)
    robot, angles = yourdfpy.URDF.load(path, load_meshes=False), np.array([-1.3, 0.2, 4.0])
    robot.update_cfg(dict(zip(arm.joint_names, angles, strict=True)))
    expected = base.matrix().numpy() @ robot.get_transform("tool")
    np.testing.assert_allclose(arm.pose(angles).matrix(), expected, atol=1e-14)
    by_autograd = torch.func.jacrev(lambda q: arm.pose(q).t)(torch.from_numpy(angles))
    torch.testing.assert_close(arm.jacobian(angles), by_autograd)

    shorter = Arm.from_urdf(path, "tool", base=base, held={"extend": 0.2}, radius=0.05)
    np.testing.assert_allclose(shorter.pose(angles[::2]).matrix(), expected, atol=1e-14)


@pytest.mark.parametrize("grip", [None, 0.04])
def test_spheres_contain_every_shape_and_fit_it(path, grip):
    arm = Arm.from_urdf(path, "tool", held=grip and {"grip": grip}, spheres_per_link=4)
    robot, angles = yourdfpy.URDF.load(path, load_meshes=False), np.array([0.7, 0.25, -2.0])
    robot.update_cfg({**dict(zip(arm.joint_names, angles, strict=True)), "grip": grip or 0.01})
    shapes = {
        "boom": trimesh.creation.cylinder(0.04, 0.4, 200),
        "slide": trimesh.creation.box(np.multiply(SLAB, [0.001, 0.002, 0.001])),
        "finger": trimesh.creation.box([0.02, 0.03, 0.1]),
    }
    shapes["boom"].apply_transform(robot.link_map["boom"].collisions[0].origin)
    centres, (links, _, radii) = arm.centres(angles).numpy(), (x.numpy() for x in arm.spheres)
    assert radii[links == 0].tolist() == [0.2] and max(np.bincount(links)) <= 4
    np.testing.assert_allclose(centres[0], [0.1, 0.2, 0.3])
    for link, (name, shape) in enumerate(shapes.items(), 1):
        shape.apply_transform(robot.get_transform(name))
        points = np.vstack([shape.vertices, trimesh.sample.sample_surface(shape, 2000, seed=0)[0]])
        outside = np.linalg.norm(points[:, None] - centres, axis=2) - radii
        assert outside[:, links == link].min(1).max() < 1e-12
        assert radii[links == link].max() < 0.7 * shape.bounding_sphere.primitive.radius


def test_a_mesh_is_found_in_a_package_that_is_named(path, tmp_path):
    (tmp_path / "store").mkdir()
    (path.parent.parent / "slab.stl").rename(tmp_path / "store" / "slab.stl")
    with pytest.raises(FileFormatError, match="line 7: the link 'slide' needs the mesh"):
        Arm.from_urdf(path, "slide", spheres_per_link=1)
    arm = Arm.from_urdf(path, "slide", packages={"parts": tmp_path / "store"}, spheres_per_link=1)
    assert arm.spheres.link.tolist() == [0, 1, 2]
    (tmp_path / "store" / "slab.stl").write_text("not a mesh")
    with pytest.raises(FileFormatError, match=r"slab\.stl (has no triangles|cannot be read)"):
        Arm.from_urdf(path, "slide", packages={"parts": tmp_path / "store"}, spheres_per_link=1)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"1.0"', '"1.0" encoding="latin-1"')
        .replace("sample", "\xe9")
        .encode("latin-1"),
        TEXT.replace("<parent", "<!-- <axis xyz='1 1 1'/> --><parent").encode(),
        TEXT.replace('"0 0 0.25"', '" 0\t0.\n +2.5E-1 "').encode(),
        TEXT.replace('"sample"', '"s" xmlns="http://www.ros.org"').encode(),
        TEXT.replace("</robot>", '<gazebo><joint name="spin"/></gazebo></robot>').encode(),
        TEXT.replace("</link>", "<visual><geometry/></visual><my:tag/></link>").encode(),
    ],
    ids=["windows", "utf-16", "latin-1", "comments", "spaces", "namespace", "gazebo", "extras"],
)
def test_a_file_as_others_save_it_gives_the_same_arm(path, saved):
    expected = Arm.from_urdf(path, "tool", radius=0).pose([1, 2, 3]).vector()
    path.write_bytes(saved)
    assert Arm.from_urdf(path, "tool", radius=0).pose([1, 2, 3]).vector().equal(expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</robot>", "", "line 27: not valid XML"),
        ('"0 0 0.25"', '"0 0 0,25"', "line 16: xyz of <origin> must be three numbers"),
        ('"0 0 0.25"', '"0 0 ${height}"', "line 16: xyz"),
        ('<link name="tool"/>', '<xacro:tool name="a"/>', "line 12: <xacro:tool> is a macro"),
        ('name="spin"', 'name="swing"', "line 20: each <joint> needs a name of its own"),
        ('<parent link="boom"/>', '<parent link="bom"/>', "line 18: .* names the link 'bom'"),
        ('"continuous"', '"floating"', "line 20: the joint 'spin' is floating"),
        ('"continuous"', '"revolute"', "'spin' is revolute and has no <limit>"),
        ('"continuous"', '"ball"', "unknown type 'ball'"),
        ('<axis xyz="0 0 -1"/>', '<mimic joint="swing"/>', "'spin' mimics another"),
        ('<axis xyz="0 1 0"/>', '<mimic joint="swing"/>', "'grip' mimics 'swing'"),
        ('"0 0 -1"', '"0 0 0"', "an axis of zero"),
        ('lower="-2"', 'lower="2"', "lower limit above its upper"),
        ('<child link="tool"/>', '<child link="hand"/>', "a second parent"),
        ('<link name="hand"/>', '<link name="hand"/><link name="x"/>', "not one tree; see x"),
        ('radius="0.2"', 'radius="-0.2"', "line 4: <sphere> needs a radius of 0 or more"),
        (' length="0.4"', "", "line 6: <cylinder> needs a length"),
        ("<sphere", "<capsule", "line 4: <capsule> is no shape"),
        ("robot", "sdf", "starts with <robot>"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(FileFormatError, match=message):
        Arm.from_urdf(path, "tool", spheres_per_link=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"several ends; give tip= .*\['finger', 'tool'\]"),
        ({"tip": "tol"}, "has no link 'tol'"),
        ({"tip": "stand"}, "no joint moves the tip"),
        ({"tip": "tool", "held": {"grip": 1}}, "grip goes from 0.01 to 0.04"),
        ({"tip": "tool", "held": {"bolt": 0}}, "no joint 'bolt' that moves"),
        ({"tip": "tool", "base": [0, 0, 0]}, "one 3-D Pose"),
        ({"tip": "tool", "spheres_per_link": 0}, "from 1 to 64"),
    ],
)
def test_bad_arguments_are_named(path, arguments, message):
    with pytest.raises(GraphError, match=message):
        Arm.from_urdf(path, **arguments)


def test_a_joint_off_the_chain_follows_the_one_that_it_mimics(path):
    def centres(**held):
        return Arm.from_urdf(path, "tool", held=held, spheres_per_link=1).spheres.centre

    expected = centres(extend=0.1, grip=0.03)
    mimic = '<mimic joint="extend" multiplier="0.2" offset="0.01"/><axis xyz="0 1 0"/>'
    path.write_text(TEXT.replace('<axis xyz="0 1 0"/>', mimic))
    torch.testing.assert_close(centres(extend=0.1), expected)
