"""`groupwise serve`: our own engine, behind the OpenAI routes and those of vLLM that training needs."""
