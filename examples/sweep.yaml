# Each section supplies the missing arguments of the function of its name.
solve:
  shape: {dim: [ring, grid]}
  noise: {dim: [1e-2, 3e-2, 1e-1]}
  seed: {dim: [0, 1, 2, 3, 4]}
  poses: 400
