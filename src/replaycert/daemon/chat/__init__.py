"""The routes of the OpenAI API: a chat request becomes a run, and its outcome a completion."""
