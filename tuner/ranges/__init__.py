"""Turns the winners of a few points into one library for a whole range of sizes.

`sizes` picks the points, and `survey` times their configs between them. `covering` works out which kernel each size
gets and how its runtime parameters follow from the size. `dispatcher` writes that as C, `linking` builds the library,
and `assembly` runs these steps and checks the result.
"""
