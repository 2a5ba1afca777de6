"""OpenAI's request and reply bodies, shared by the endpoint and by Batch files."""

from draftline.openai_format.batch import batch_call
from draftline.openai_format.errors import ApiError
from draftline.openai_format.replies import Reply
from draftline.openai_format.requests import CHAT_URL, COMPLETIONS_URL, Call, parse_body
from draftline.openai_format.vocabulary import Vocabulary

__all__ = ["CHAT_URL", "COMPLETIONS_URL", "ApiError", "Call", "Reply", "Vocabulary", "batch_call", "parse_body"]
