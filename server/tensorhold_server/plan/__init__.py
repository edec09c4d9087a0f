"""Pure functions from specs, indices and axes to the plans that devices run."""
