"""What generated code needs around it: the JIT, the thread pool and shared routines."""
