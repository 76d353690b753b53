"""From data to the posterior."""
