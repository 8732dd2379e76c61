# The settings and their defaults are the dataclasses behind `schema`; `--cfg job` prints them.
# Later entries win: the recipe's defaults.yaml, then +exp=..., then the command line.
defaults:
  - schema
  - optim: adam
  - schedule: noam
  - _self_
  - recipe_defaults
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run writes to exp_dir alone, and never under a time stamp.
hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${exp_dir}
    subdir: .
