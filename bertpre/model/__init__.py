"""BERT as Keras layers, and its initial weights."""
