"""Rows for people to read."""
