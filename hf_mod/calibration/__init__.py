"""Fitting routers, bypasses and thresholds to a frozen backbone. `convert` and `finetune` both use it."""
