"""Tables, which hold no statistics of their own."""
