"""Judges any OpenAI-compatible engine on the agent loop, from outside: as an HTTP client."""
