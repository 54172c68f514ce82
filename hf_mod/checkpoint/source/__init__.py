"""Reading the dense model that a routed one is made from."""
