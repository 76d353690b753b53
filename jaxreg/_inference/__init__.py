"""What a posterior can answer."""
