"""Exactly the code that is copied into a checkpoint: flat, and with no import but PyTorch and Transformers."""
