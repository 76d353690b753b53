"""Double words, reductions and triangular algebra."""
