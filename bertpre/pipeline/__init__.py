"""Runs the stages of a run, and skips those that are up to date."""
