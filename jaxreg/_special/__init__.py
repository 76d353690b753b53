"""Tail areas, quantiles and variates."""
