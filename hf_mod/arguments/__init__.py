"""Checking the arguments of commands and public functions, where they enter."""
