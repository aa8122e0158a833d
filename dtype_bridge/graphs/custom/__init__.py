"""Users' own cuDNN graphs, and the reference that computes any cuDNN graph."""
