"""Turns the winners of a few points into one library for a whole range of sizes.

`sizes` picks the points, `survey` times their configs between them, and `selection` chooses among those. `covering`
gives every size a kernel, and `paths` finds how that kernel's runtime parameters follow from the size. `dispatcher`
writes that as C, `linking` builds the library, and `assembly` runs these steps and checks the result.
"""
