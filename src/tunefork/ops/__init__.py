"""Plans: what a model computes, said without reference to any device."""
