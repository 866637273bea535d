"""Reading images, folders and manifests; splits; the feature cache."""
