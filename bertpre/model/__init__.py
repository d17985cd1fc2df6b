"""BERT as Keras layers, its initial weights, and a NumPy BERT to check it against."""
