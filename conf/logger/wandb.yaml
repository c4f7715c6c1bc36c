# Needs the package wandb.
_target_: lightning.pytorch.loggers.WandbLogger
project: pvlight
name: null
offline: false
