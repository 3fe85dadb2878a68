"""GMM statistics of embeddings, and the drift that they show. No I/O."""
