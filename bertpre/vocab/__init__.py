"""The SentencePiece trainer, and the tokenizer that the rest uses. No TensorFlow."""
