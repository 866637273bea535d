"""Slow, literal float64 versions of the equations, which the fast code is tested against."""
