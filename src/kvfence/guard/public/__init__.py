"""Public prefixes: the leading tokens that the operator lets all salts share."""
