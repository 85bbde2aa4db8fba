"""A cluster's settings: their model, where they come from, and their units."""
