"""Finding the fastest knobs for each kernel on this chip, and keeping them."""
