# @package _global_
# The ten workloads of the data set odyn-network/benchmark-dataset-finetune.
workloads: ../../results/odyn_reference.csv
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      gpu: "null"  # The table's card is only the one on which `validate` compares.
