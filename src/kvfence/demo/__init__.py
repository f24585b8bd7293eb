"""A leak, its cause and its cure, run for real on the simulator."""
