"""What one run is: its settings, its model and data, and its identity."""
