"""From a graph to a function: the only importer of `codegen`. Internal."""
