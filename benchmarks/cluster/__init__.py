"""Ways to bring one host's weights to many, each timed in a lab of network namespaces with shaped links."""
