"""From a name, a folder or a model in memory to a pair of networks that we have measured."""
