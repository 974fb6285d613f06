"""What the layers need in order to stand in for parts of transformers' models. Nothing here imports transformers."""
