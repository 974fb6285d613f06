"""The preparation and the scan in one kernel, so that nothing but inputs and results is in global memory.

A program takes a sequence of one value head. It loads and stores whole chunks, but moves the state on after each *tile*
of 16 tokens. T and W are then so small that one warp finds a tile's, in float32 and for keys of any length. Four such
warps prepare a chunk while the others take the state through the chunk before it.

The errors Z, the gradient dV and the state at a chunk's start do not depend on where the tiles are cut. So the same
kernel makes both scans of the backward, for gradient kernels that work on whole chunks.
"""
