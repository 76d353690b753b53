"""Plumbing around JAX: records, the chunk loop, sharding and elementwise rules."""
