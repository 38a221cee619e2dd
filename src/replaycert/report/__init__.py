"""The parts that every study's page is made of."""
