"""What vLLM's CPU back end lacks for pipeline stages, and for cores that share their experts."""

from typing import Any


def allocate_stage_inputs() -> None:
    """vLLM does so in its warm-up, which a CPU skips in eager mode."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    original = CPUModelRunner.load_model

    def load_model(runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )

    CPUModelRunner.load_model = load_model


def exchange_uneven_batches() -> None:
    import torch
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def all_gatherv(group: Any, given: Any, dim: int = 0, sizes: Any = None) -> Any:
        if isinstance(given, list):
            return [all_gatherv(group, each, dim) for each in given]
        parts: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(parts, given, group=group.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(group: Any, given: Any, dim: int = -1, sizes: Any = None) -> Any:
        total = given.clone()
        torch.distributed.all_reduce(total, group=group.cpu_group)
        return total.split(sizes or total.shape[dim] // group.world_size, dim)[group.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
