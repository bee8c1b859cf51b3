"""Integer arithmetic and conditions: sizes, affine forms, polynomials, intervals, folding and isl."""
