"""The chunked delta rule on tokens that are divided among ranks.

A slot's last sequence takes a state S to C + M S. The forward chains every slot's C and M into the state that enters
each slot. The backward chains D, the gradient of a slot's entering state from that slot's own outputs, the other way:
dS = D + Mᵀ dS'. `route.py` cuts a rank's tokens into pieces and runs them, and `exchange.py` has the chains.
"""
