"""What `make bench` and `make bench-gpu` run."""
