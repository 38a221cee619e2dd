"""Between text and tokens: chat templates, prompts, answers and where answers end."""
