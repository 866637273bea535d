"""From images to local features."""
