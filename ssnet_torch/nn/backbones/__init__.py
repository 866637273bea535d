"""Networks as sources of local features."""
