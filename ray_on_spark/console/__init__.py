"""What people see: progress on a terminal, and HTML in a notebook."""
