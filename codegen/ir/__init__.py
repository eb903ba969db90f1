"""The two representations that codegen works on: index stages, and the loop tree."""
