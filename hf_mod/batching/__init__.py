"""Continuous batching: Transformers' scheduler and paged cache, around routed passes."""
