"""Complex numbers become pairs of reals, so that no later pass or back end knows them."""
