"""Results as text and tables, with no statistics of their own."""
