# learning_rate becomes the optimizer's lr. Add any other argument with a plus: +optimizer.eps=1e-6
_target_: torch.optim.AdamW
learning_rate: 5.0e-4
weight_decay: 1.0e-2
