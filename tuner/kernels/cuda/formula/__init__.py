"""The CUDA families for formulas. Each nest is one kernel, and the knobs go to the nest that takes the most time."""
