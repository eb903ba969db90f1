"""The file formats that `symgraph tsne` reads, each through its own library, imported on first use."""
