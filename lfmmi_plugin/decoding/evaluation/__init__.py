"""Error rates, and the tuning of the LM scale, the word penalty and the word confidences."""
