"""The inputs' gradients, for all chunks at once, from what the two scans left.

With S the state before a chunk and dS the gradient of the one after it:

    d(q exp(G)) = dO S^T      d(k exp(G)) = -dV S^T      d(beta k exp(G_last - G)) = Z dS^T
    d(P beta) = dO Z^T        d(A beta) = -dV Z^T

A key both reads the state and writes to it, and beta scales only the writing. So beta's gradient is the key times its
gradient as a writer, taken before that is multiplied by beta.

A pair of tokens owes its share of the gates' gradient to the gates between them: it is added at the reader, taken off
at the writer, and summed from the chunk's end. Both ends use the same rounded operands, so that they cancel. A
remainder would reach every earlier gate, and add up in the gradient of dt_bias.
"""
