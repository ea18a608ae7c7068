"""Local and remote files, whatever they hold."""
