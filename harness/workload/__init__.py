"""The training job itself, for real tensors and for tensors without data."""
