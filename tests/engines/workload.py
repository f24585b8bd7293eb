from lab.workload import greedy, metrics, mixed

__all__ = ["greedy", "metrics", "mixed"]
