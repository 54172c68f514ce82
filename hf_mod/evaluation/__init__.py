"""Scoring, timing and marking: what `eval`, `sweep`, `compare` and `bench` share."""
