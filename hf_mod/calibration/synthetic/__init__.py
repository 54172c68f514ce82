"""Text of many kinds, made without a network, so that routers also hold on text unlike the user's."""
