"""From index stages to native code. Internal: only `symgraph.compile` may import it."""
