"""The routed model, checked against the stock model and against `reference`."""
