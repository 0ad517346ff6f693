"""Everything that only a real GPU can answer, in one run. It needs only the standard library, and PyTorch if present."""
