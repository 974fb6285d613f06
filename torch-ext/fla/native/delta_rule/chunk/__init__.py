"""The chunked forward and backward in Triton.

For a chunk of 64 tokens with entering state S, G the running sum of the log-gates, and q, k normalised and scaled:

    A_ij = sum_d k_id k_jd exp(G_id - G_jd), j < i       T = (I + A beta)^-1
    P_ij = sum_d q_id k_jd exp(G_id - G_jd), j <= i      W = P beta T
    X = V - (k exp(G)) S                                 Z = T X, each token's prediction error
    O = (q exp(G)) S + W X
    S <- exp(G_last) S + (k exp(G_last - G))^T beta Z

`prepare` builds T and W for all chunks at once, `scan` carries the state through them, `split` lets several programs
share one sequence, and `gradients` turns the scans' states into the inputs' gradients.
"""
