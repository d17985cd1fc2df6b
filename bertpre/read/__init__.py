"""Files and data in memory, to rows or to documents. Nothing here imports TensorFlow."""
