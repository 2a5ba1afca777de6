"""Turning logits into tokens: strategies, logit processors, stops and drafters."""
