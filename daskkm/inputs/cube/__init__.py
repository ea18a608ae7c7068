"""Arrays with named dimensions, whose positions are the rows."""
