"""The chunked forward and backward.

For a chunk of 64 tokens with entering state S, G the running sum of the log-gates, and q, k normalised and scaled:

    A_ij = sum_d k_id k_jd exp(G_id - G_jd), j < i       T = (I + A beta)^-1
    P_ij = sum_d q_id k_jd exp(G_id - G_jd), j <= i      W = P beta T
    X = V - (k exp(G)) S                                 Z = T X, each token's prediction error
    O = (q exp(G)) S + W X
    S <- exp(G_last) S + (k exp(G_last - G))^T beta Z

A kernel set has four stages. `prepare` builds the inverse T and the mixer W for all chunks at once, `summarise` lets
several programs share one sequence, `scan` carries the state through the chunks, and `gradients` turns the scans'
states into the inputs' gradients. `pipeline.py` calls them.

In the kernels' docstrings, a tensor "by token" is the caller's [B, tokens, heads, channels], which comes as a `Strided`
or a TMA descriptor. Mixers, Inverses, Scales and Tiles are the workspace of `common/records.py`. Chunks and Segments
are the tables of `common/tables.py`, or None if the call is not packed.
"""
