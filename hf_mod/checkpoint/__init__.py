"""Reading and writing checkpoints, their recipes, and finding the model that one was made from."""
