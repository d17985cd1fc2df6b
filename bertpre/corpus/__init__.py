"""Files to documents to sentences. Nothing here imports TensorFlow."""
