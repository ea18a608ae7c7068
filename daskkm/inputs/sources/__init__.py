"""What workers read rows from. A source is a picklable description, which each opens for itself."""
