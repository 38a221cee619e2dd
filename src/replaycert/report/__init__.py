"""The parts of a page: a study's, or the log's."""
