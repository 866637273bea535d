"""From images to local features, and the stages that change them."""
