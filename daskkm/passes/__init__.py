"""What one pass does to one block, and how two results merge."""
