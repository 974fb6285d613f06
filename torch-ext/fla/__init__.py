"""Linear attention kernels. `fla.X` is ours; `fla.ops.X` and `fla.modules.X` are flash-linear-attention's."""
