"""The kernel set in Gluon for the cards whose matrix instruction is `mma.sync`: sm80, sm86, sm89 and sm120."""
