"""Sweeps as Slurm arrays: a frozen plan, cut into shares, and one task for each share."""
