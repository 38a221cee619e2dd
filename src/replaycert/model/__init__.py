"""A model as its files give it: loading, text and masks, and tracing to a program."""
