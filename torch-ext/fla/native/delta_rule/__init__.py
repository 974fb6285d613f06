"""Gated DeltaNet and Kimi Delta Attention: one recurrence, with one gate per head or one per key channel."""
