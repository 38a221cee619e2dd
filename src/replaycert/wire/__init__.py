"""What is stored: one frozen module for each format version, and the means to read them all."""
