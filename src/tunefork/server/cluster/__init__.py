"""Several machines behind one address, on Ray Serve."""
