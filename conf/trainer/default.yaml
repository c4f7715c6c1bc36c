# Arguments of lightning.Trainer. Add any other with a plus: +trainer.gradient_clip_val=1
max_epochs: 30
max_steps: -1
max_time: null
devices: 1
num_nodes: 1
strategy: auto
limit_train_batches: null
limit_val_batches: null
check_val_every_n_epoch: 1
accumulate_grad_batches: 1
num_sanity_val_steps: 0
log_every_n_steps: 10
enable_progress_bar: true
enable_model_summary: false
