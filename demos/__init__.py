"""The story of `kvfence demo`, told on real engines from the lab."""
