# Each section supplies the missing arguments of the function of its name.
seed: {dim: [0, 1]}

spirals: {points: 600, noise: 0.03}

pretrain:
  network:
    width: {dim: [8, 16, 32]}
    depth: {dim: [1, 2, 3], along: width}  # paired: 8 with 1, 16 with 2, 32 with 3
  schedule: {lr: 1e-2, steps: 20}
  seed: ${seed}

finetune:
  schedule:
    lr: {dim: [1e-3, 1e-2, 1e-1]}
    steps: 80
  seed: ${seed}
  _where_: lr * width < 2  # leaves out the largest network at the largest rate

plot:
  width: ${pretrain.network.width}
  depth: ${pretrain.network.depth}
  lr: ${finetune.schedule.lr}
  path: out/staged.png
