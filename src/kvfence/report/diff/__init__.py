"""What changed between two saved results of one command."""
