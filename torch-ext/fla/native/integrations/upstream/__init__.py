"""`patch_fla`: running an installed flash-linear-attention, "upstream", on our ops."""
