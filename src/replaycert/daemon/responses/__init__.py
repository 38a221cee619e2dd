"""OpenAI's Responses API, as a translation into the chat request and out of its events."""
