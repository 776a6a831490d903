"""Which tokens have their state in which pages. Integers only."""
