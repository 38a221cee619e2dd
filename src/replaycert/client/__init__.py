"""The daemon's messages, and a client that checks what it is told. Neither needs torch."""
