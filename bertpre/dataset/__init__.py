"""The token store, sentence pairs, masking, packing and padding. NumPy only."""
