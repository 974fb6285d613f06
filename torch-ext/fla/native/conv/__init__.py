"""The short causal convolution in front of a linear-attention layer."""
