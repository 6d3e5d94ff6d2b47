"""From a sweep to the trials that are worth running."""
