"""Documents drafted from saved results, for security teams, buyers and providers."""
