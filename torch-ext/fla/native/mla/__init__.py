"""Decoding with multi-head latent attention (MLA) over a paged cache."""
