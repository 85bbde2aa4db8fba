"""A cluster's credentials: Ray's token, TLS certificates, and the variables that carry them."""
