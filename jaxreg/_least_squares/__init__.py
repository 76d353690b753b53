"""The one solver. `solve.py` is the way in, and says where everything else is."""
