_target_: torch.optim.SGD
learning_rate: 1.0e-2
weight_decay: 1.0e-4
momentum: 0.9
