"""What runs onepass inside other engines."""
