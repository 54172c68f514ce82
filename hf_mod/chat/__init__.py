"""From text or messages to an answer: what `generate`, `chat`, `compare` and the server share."""
