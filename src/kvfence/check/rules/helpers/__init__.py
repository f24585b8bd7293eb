"""What several rules ask of a node. Nothing here is a rule."""
