"""Second-order pooling."""
