"""`replaycert serve`: HTTP in front of the same executor and log. It makes no decisions."""
