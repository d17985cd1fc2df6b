"""Labelled tables and their tasks. Training goes through `training`."""
