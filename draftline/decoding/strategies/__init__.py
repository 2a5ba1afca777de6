"""What a request does with its logits. Strategies know nothing of the model, the cache or the batch."""

from draftline.decoding.strategies.base import Strategy
from draftline.decoding.strategies.beam import BeamSearch
from draftline.decoding.strategies.sample import Sampling
from draftline.decoding.strategies.score import Scoring

STRATEGIES: dict[str, type[Strategy]] = {"sample": Sampling, "beam": BeamSearch, "score": Scoring}
