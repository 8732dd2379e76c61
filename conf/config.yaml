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
  help:
    header: "Usage: python SCRIPT [+exp=PRESET] [KEY=VALUE ...]"
    footer: |
      The manual's page "Configuration keys" gives each key's meaning and unit.
      With -m, a command is a sweep. --hydra-help lists Hydra's own options.
  output_subdir: null
  job:
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${exp_dir}
    subdir: .
