"""Pool local image features better than average pooling does."""
