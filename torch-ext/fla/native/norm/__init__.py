"""The gated RMS norm behind a linear-attention layer."""
