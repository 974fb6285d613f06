"""Host code that every op shares. Importing it does not import Triton."""
