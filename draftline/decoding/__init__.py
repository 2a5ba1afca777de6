"""Turning logits into tokens: strategies, logit processors, the sampler, grammars and stops. It needs no model."""
