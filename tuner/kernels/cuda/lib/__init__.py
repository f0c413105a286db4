"""The pieces that CUDA families share: instructions, launches, vectors and epilogues."""
