"""Random inputs for the op, and the comparison of bits."""

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OTHERS += [torch.complex64, torch.complex128]
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def values(shape, dtype):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.randint(0, 120, shape, dtype=dtype)


def any_bits(shape, dtype):
    """Uniform over bit patterns, so subnormals, overflow and NaN all occur."""
    raw = torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype).squeeze(-1)


def view_of_shape(rng, shape, dtype):
    """A tensor of `shape` that is dense, permuted, sliced or expanded."""
    kind = rng.choice(["dense", "dense", "permuted", "sliced", "expanded"])
    if kind == "permuted":
        order = rng.sample(range(len(shape)), len(shape))
        base = values([shape[axis] for axis in order], dtype)
        return base.permute([order.index(axis) for axis in range(len(shape))])
    if kind == "sliced":
        cuts = [(rng.randrange(2), rng.choice([1, 1, 2])) for _ in shape]
        pairs = list(zip(shape, cuts, strict=True))
        base = values([start + size * step for size, (start, step) in pairs], dtype)
        return base[tuple(slice(start, None, step) for start, step in cuts)]
    if kind == "expanded":
        return values([rng.choice([1, size, size]) for size in shape], dtype).expand(shape)
    return values(shape, dtype)


def random_call(rng, dtype):
    """Valid `a, b, dim` of any rank from 1 to 5, with broadcasting and some empty axes."""
    rank = rng.randint(1, 5)
    shape = [rng.choice([1, 2, 2, 3, 4, 5, 7, 8, 9]) for _ in range(rank)]
    shape[rng.randrange(rank)] = rng.choice([0, 3, 15, 16, 17, 33, 64, 100, 1025])
    dim = rng.randrange(-rank, rank)
    inputs = []
    for _ in range(2):
        own = [1 if rng.random() < 0.15 else size for size in shape]
        own[dim] = 3
        inputs.append(view_of_shape(rng, own, dtype))
    return *inputs, dim


def assert_same_bits(actual, expected):
    """Equal bit for bit, the sign of zero included. Any NaN stands for any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.is_floating_point():
        assert torch.equal(actual.isnan(), expected.isnan())
        actual, expected = (
            x.masked_fill(x.isnan(), 0).view(_BITS[x.itemsize]) for x in (actual, expected)
        )
    assert torch.equal(actual, expected)
