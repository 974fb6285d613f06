"""The chunked forward and backward in Triton.

For a chunk of 64 tokens with entering state S, G the running sum of the log-gates, and q, k normalised and scaled:

    A_ij = sum_d k_id k_jd exp(G_id - G_jd), j < i       T = (I + beta A)^-1
    P_ij = sum_d q_id k_jd exp(G_id - G_jd), j <= i      W = P T
    X = beta (V - (k exp(G)) S)                          the writes are U = T X
    O = (q exp(G)) S + W X
    S <- exp(G_last) S + (k exp(G_last - G))^T U

`prepare` builds T and W for all chunks at once, `scan` carries the state through them, `split` lets several programs
share one sequence, and `gradients` turns the scans' states into the inputs' gradients.
"""
