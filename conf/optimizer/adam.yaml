_target_: torch.optim.Adam
learning_rate: 5.0e-4
weight_decay: 0.0
