import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from torch_mlu_cross.factor import GraphError, Pose
from torch_mlu_cross.factor.manifolds import so3

from .worlds import F64, as_matrix, assert_same_poses, random_poses

both_dims = pytest.mark.parametrize("dim", [2, 3])
ANGLES = [0, 1e-12, 1e-5, 0.00999, 0.01001, 0.02001, 0.0999, 0.1001, 1, 3, math.pi - 1e-9]


def with_angles(dim):
    axes = torch.nn.functional.normalize(torch.randn(len(ANGLES), 2 * dim - 3, dtype=F64))
    return Pose(axes * torch.tensor(ANGLES, dtype=F64)[:, None], torch.randn(len(ANGLES), dim))


@both_dims
@pytest.mark.parametrize("shapes", [((), ()), ((5,), ()), ((4, 1), (5,)), ((3,), (3, 3))])
def test_the_two_operations_are_those_of_matrices(dim, shapes):
    a, b = (random_poses(dim, *shape, turn=2) for shape in shapes)
    np.testing.assert_allclose(as_matrix(a + b), as_matrix(a) @ as_matrix(b), atol=1e-13)
    np.testing.assert_allclose(
        as_matrix(a - b), np.linalg.inv(as_matrix(b)) @ as_matrix(a), atol=1e-13
    )
    np.testing.assert_allclose(as_matrix(a.inverse()), np.linalg.inv(as_matrix(a)), atol=1e-13)
    assert (a + b).phi.norm(dim=-1).max() <= math.pi
    torch.testing.assert_close(a.transform(b.t), (a + b).t)


@both_dims
@pytest.mark.parametrize(("dtype", "atol"), [(F64, 1e-14), (torch.float32, 2e-6)])
def test_conversions_from_zero_to_a_half_turn(dim, dtype, atol):
    exact = with_angles(dim)
    pose, expected = exact.to(dtype), as_matrix(exact)
    keep = [0, 1, 2, 3] if dim == 3 else [0, 1, 3]
    np.testing.assert_allclose(pose.matrix(), expected[:, keep][:, :, keep], atol=atol)
    for quaternion in (pose.quaternion_xyzw(), pose.quaternion_wxyz().roll(-1, -1)):
        turned = Rotation.from_quat(quaternion.numpy()).as_matrix()
        np.testing.assert_allclose(turned, expected[:, :3, :3], atol=atol)
    back = [Pose.from_matrix(pose.matrix()), Pose.from_matrix(pose.matrix()[:, :-1])]
    if dim == 3:
        back.append(Pose.from_quaternion_xyzw(-3 * pose.quaternion_xyzw(), pose.t))
        back.append(Pose.from_quaternion_wxyz(pose.quaternion_wxyz(), pose.t))
    for again in back:
        assert again.t.dtype == dtype
        assert_same_poses(again, exact, atol)


@pytest.mark.parametrize("phi", [(0, 0, 0), (0.01, 0.02, -0.01), (0.00999, 0, 0), (1, -2, 0.5)])
def test_two_orders_of_gradient_match_finite_differences(phi):
    def through_everything(phi):
        pose = Pose(phi, [1, 2, 3])
        again = Pose.from_matrix(pose.matrix()) + Pose.identity(3)
        return pose.rotation_matrix(), again.phi

    phi = torch.tensor(phi, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(through_everything, phi, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(through_everything, phi)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda q: Pose.from_quaternion_wxyz(q, [0, 0, 0]), [0.0, 1, 0, 0]),
        (lambda r: Pose.from_rotation_matrix(r, [0, 0, 0]), [[-1.0, 0, 0], [0, 1, 0], [0, 0, -1]]),
        (lambda phi: Pose(phi, [0, 0, 0]).inverse(), [0, 0, math.pi]),
    ],
)
def test_log_at_a_half_turn_has_finite_gradients(make, value, dtype):
    value = torch.tensor(value, dtype=dtype)
    assert make(value).phi.norm() == pytest.approx(math.pi)
    jacobian = torch.func.jacrev(lambda x: make(x).phi)(value)
    assert jacobian.isfinite().all() and jacobian.abs().max() > 0.5


def test_the_jacobians_of_exp_and_log_match_autograd():
    eye = torch.eye(3, dtype=F64)
    for phi in with_angles(3).phi[:-1]:
        pose = Pose(phi, [0, 0, 0])
        by_step = torch.func.jacfwd(lambda x, pose=pose: (pose + Pose(x, pose.t)).phi)(0 * phi)
        right = torch.func.jacfwd(lambda x, pose=pose: (Pose(x, pose.t) - pose).phi)(phi)
        change = so3.perturbed(phi[:, None], eye) - phi[:, None]
        torch.testing.assert_close(change, by_step, atol=1e-11, rtol=0)
        torch.testing.assert_close(so3.right_jacobian(phi, eye), right, atol=1e-11, rtol=0)


def test_poses_pass_through_vmap_and_index_like_tensors():
    a, b = random_poses(3, 4, 2), random_poses(3, 4, 2)
    assert_same_poses(torch.vmap(lambda x, y: x - y)(a, b), a - b)
    assert a[1].shape == (2,) and a[..., 0].shape == (4,) and len(list(a)) == 4
    assert Pose(0.5, [1, 2]).vector().tolist() == [1, 2, 0.5]
    assert Pose([0.5, 0.25], torch.zeros(2, 2)).phi.shape == (2, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pose([0, 0, 0], [1, 2]),
        lambda: Pose(torch.zeros(4, 3), torch.zeros(5, 3)),
        lambda: Pose("north", [1, 2]),
        lambda: Pose.identity(2) + Pose.identity(3),
        lambda: Pose.from_matrix(torch.eye(5)),
        lambda: Pose.identity(3).transform([1, 2]),
    ],
)
def test_bad_poses_are_refused(make):
    with pytest.raises(GraphError):
        make()
