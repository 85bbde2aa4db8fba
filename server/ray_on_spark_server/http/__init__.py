"""The job server's routes, its status page, and the client that calls them."""
