"""What a tensor is: dtypes, layouts, specs and indices."""
