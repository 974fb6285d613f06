"""A block's decode step between its projections: the convolution, the gates, the recurrence and the gated norm."""
