"""PNG, JPEG, BMP, GIF and WebP."""
