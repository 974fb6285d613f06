"""The Gluon code that the kernel sets of Hopper and of the cards with `mma.sync` share."""
