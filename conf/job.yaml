# The settings that every command shares.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: outputs/${hydra:job.config_name}/${now:%Y-%m-%d_%H-%M-%S}

# Hydra itself writes nothing for a single run, so a command that is refused leaves no files.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
