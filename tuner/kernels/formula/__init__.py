"""What the formula families of both devices share: index algebra, arithmetic, and evaluating a nest over a tile.

A family decides only which elements each thread takes. The evaluator writes the code for them, and finds by algebra
which of their loads and stores are neighbours, so no formula needs a rule of its own to be vectorised.
"""
