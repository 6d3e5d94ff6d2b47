"""A table with one workload in each row, as `workloads=` and `export --dataset` read it."""
