"""From logits to picks: processors, the sampler and the scores, batched over every kind of row."""
