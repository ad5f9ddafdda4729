"""Models that are asked but never trained, over the OpenAI-compatible API, and what they cost."""
