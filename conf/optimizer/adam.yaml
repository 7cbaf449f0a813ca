name: adam
lr: 0.01
weight_decay: 5.0e-4
betas: [0.9, 0.999]
eps: 1.0e-8
